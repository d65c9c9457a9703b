"""Sizing: the time and memory of each group on each rectangle, in its best tiling."""
