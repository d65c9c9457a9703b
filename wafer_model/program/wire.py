"""How a message's elements become wavelets of 32 bits.

Two 16-bit elements share a wavelet; any other takes one. A sparse message is a header with its
count of entries, then their values, then for each the zeros skipped before it, in 16 bits. If that
would be no shorter, the header says so and every element follows.
"""

from typing import Any

import numpy as np

from wafer_model.isa import DTYPES

_DENSE, _LONGEST_GAP = 0xFFFFFFFF, 0xFFFF


def per_word(dtype: str) -> int:
    return 2 if DTYPES[dtype].itemsize == 2 else 1


def word_count(elements: Any, dtype: str) -> Any:
    return -(-elements // per_word(dtype))


def to_words(array: np.ndarray) -> np.ndarray:
    flat = np.ascontiguousarray(array).reshape(-1)
    bits = flat.view(f"u{flat.itemsize}")
    if flat.itemsize == 2:
        return np.append(bits, np.zeros(len(bits) % 2, np.uint16)).view(np.uint32)
    return bits.astype(np.uint32, copy=False)


def from_words(words: np.ndarray, dtype: str) -> np.ndarray:
    """The elements, with the filler of any half-empty word among them."""
    if per_word(dtype) == 2:
        return np.ascontiguousarray(words).view(DTYPES[dtype])
    return words.astype(f"u{DTYPES[dtype].itemsize}", copy=False).view(DTYPES[dtype])


def nonzero(array: np.ndarray) -> np.ndarray:
    """For floats, and for the bits of 16-bit floats. A zero's sign is not sent."""
    return array.view(f"u{array.itemsize}") << 1 != 0


def _entries(flat: np.ndarray) -> np.ndarray:
    """Positions to send: those of non-zeros, and enough zeros to keep every gap in 16 bits."""
    kept = nonzero(flat)
    marks = np.arange(_LONGEST_GAP, len(flat), _LONGEST_GAP + 1)
    kept[marks] = True
    return np.flatnonzero(kept)


def _sparse_words(entries: int, dtype: str) -> int:
    return word_count(entries, dtype) + word_count(entries, "uint16")


def words_for_entries(entries: int, size: int, dtype: str) -> int:
    return 1 + min(_sparse_words(entries, dtype), word_count(size, dtype))


def sparse_word_count(array: np.ndarray) -> int:
    return words_for_entries(len(_entries(array.reshape(-1))), array.size, array.dtype.name)


def to_sparse_words(array: np.ndarray) -> np.ndarray:
    flat = array.reshape(-1)
    entries, dtype = _entries(flat), flat.dtype.name
    if _sparse_words(len(entries), dtype) >= word_count(len(flat), dtype):
        return np.append(np.uint32(_DENSE), to_words(flat))
    gaps = (np.diff(entries, prepend=-1) - 1).astype(np.uint16)
    return np.concatenate(
        [np.array([len(entries)], np.uint32), to_words(flat[entries]), to_words(gaps)]
    )


def from_sparse_words(words: np.ndarray, dtype: str, size: int) -> np.ndarray:
    count = int(words[0])
    if count == _DENSE:
        return from_words(words[1:], dtype)
    values, gaps = np.split(words[1:], [word_count(count, dtype)])
    flat = np.zeros(size, DTYPES[dtype])
    positions = np.cumsum(from_words(gaps, "uint16")[:count].astype(np.int64) + 1) - 1
    flat[positions] = from_words(values, dtype)[:count]
    return flat
