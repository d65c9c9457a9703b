"""The `waferc` and `waferc-opt` commands."""
