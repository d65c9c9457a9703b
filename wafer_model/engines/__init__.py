"""The ways to run a loaded phase: fused, PE by PE, and cycle by cycle."""
