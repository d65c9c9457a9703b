"""The search that improves on the simple placer. Importing it imports numba."""
