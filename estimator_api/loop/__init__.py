"""Runs a captured step on batch after batch."""
