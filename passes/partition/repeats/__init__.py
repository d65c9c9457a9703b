"""Repeated blocks as loops, and the recomputation that such loops allow."""
