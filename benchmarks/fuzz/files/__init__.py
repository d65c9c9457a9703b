"""Damages the files that waferc reads. Each must then work, or end in a short waferc.Error."""
