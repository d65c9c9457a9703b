"""Runs the passes: the stage hook, outside passes, and retries."""
