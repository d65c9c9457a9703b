"""Marks the ops that work a value out again to save memory. A report counts them as overhead."""

_MARK = " (recomputed)"


def recomputed(layer: str) -> str:
    return layer if is_recomputed(layer) else layer + _MARK


def is_recomputed(layer: str) -> bool:
    return _MARK in layer
