"""What must hold of a phase before the wafer runs it. Each breach is a located Fault."""
