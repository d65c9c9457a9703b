"""Differential fuzzing of the compiler, and damage to its files. docs/fuzzing.md describes both."""
