"""Drives a compile, from a model to its Program."""
