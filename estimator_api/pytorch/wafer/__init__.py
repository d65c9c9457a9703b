"""Traced functions as programs on a wafer, kept in step with the tensors on the host."""
