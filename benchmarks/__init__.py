"""Measurements that are too long or too noisy for tests. Run each with `python -m`."""
