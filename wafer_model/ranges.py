"""Expands many ranges of integers at once."""

import numpy as np


def joined_ranges(
    starts: np.ndarray, lengths: np.ndarray, dtype: type[np.signedinteger] = np.int64
) -> np.ndarray:
    """range(start, start + length) for each pair, end to end."""
    found = np.repeat((starts - np.cumsum(lengths) + lengths).astype(dtype), lengths)
    found += np.arange(len(found), dtype=dtype)
    return found
