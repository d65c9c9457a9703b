"""The wafer: its hardware, instruction set, artifact format and engines."""
