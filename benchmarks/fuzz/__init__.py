"""Differential fuzzing of the compiler, and damage to its files. See docs/internals/fuzzing.md."""
