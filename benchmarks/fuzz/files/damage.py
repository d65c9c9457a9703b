"""Ways to spoil bytes, words, trees of plain data and arrays."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.fuzz.cases import Arrays, Dice

_NUMBERS = (0, -1, 1, 2, 33, 4096, 10**6, 2**31 - 1, 2**40, 2**63, -(2**63), 10**30, 0.5, 1e308)
_OTHERS = (None, True, "", "x", "é\n", "x" * 5000, [], {}, [[]], [1, "x"], {"op": 1}, float("nan"))
_WORDS = (*map(str, _NUMBERS), "9" * 5000, "", "x", "nan", '"', "[", "{", "(*", "->", "%9", "\0")


def spoiled_bytes(dice: Dice, contents: bytes) -> bytes:
    # Headers come first, and most of what a reader trusts is in them.
    start = dice.between(0, min(len(contents), dice.pick((16, 300, len(contents)))) - 1)
    stop = start + dice.pick((1, 1, 4, 100))
    before, part, after = contents[:start], contents[start:stop], contents[stop:]
    flipped = bytes(byte ^ 1 << dice.between(0, 7) for byte in part)
    return before + dice.pick((b"", after, part * 2 + after, *[flipped + after] * 3))


def spoiled_text(dice: Dice, contents: bytes) -> bytes:
    """One line or word is dropped, doubled or replaced."""
    by_line = dice.chance(0.2)
    pieces = re.split(r"(.+\n)" if by_line else r"(\w+)", contents.decode())
    at = dice.pick(range(1, len(pieces), 2))
    others = ("", pieces[at] * 2) if by_line else _WORDS
    pieces[at] = dice.pick(others if dice.chance(0.6) else pieces[1::2])
    return "".join(pieces).encode()


def _slots(tree: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from _slots(tree[key])


def spoiled_tree(dice: Dice, tree: Any) -> Any:
    """One entry is dropped, repeated, or given a near, an odd or another entry's value."""
    holder = [copy.deepcopy(tree)]
    parent, key = dice.pick(slots := list(_slots(holder)))
    old, way = parent[key], dice.between(0, 5)
    alike = [node[at] for node, at in slots if type(node[at]) is type(old)]
    if way == 0 and parent is not holder:
        del parent[key]
    elif way == 1 and isinstance(parent, list):
        parent.insert(key, old)
    elif way == 2:
        parent[key] = copy.deepcopy(dice.pick(alike))
    elif way < 5 and isinstance(old, int | float):
        parent[key] = dice.pick((old + 1, old - 1, *_NUMBERS))
    else:
        parent[key] = dice.pick(_NUMBERS + _OTHERS)
    return holder[0]


def spoiled_arrays(dice: Dice, arrays: Arrays) -> Arrays:
    """One array is dropped, or gets another shape, type or element."""
    if not arrays:
        return {"stray": np.zeros(1)}
    old = arrays[name := dice.pick(sorted(arrays))]
    edited = old.copy()
    if old.size:
        number = np.array(dice.pick((0, 1, 2, 3, -1, 17, 2**15, 2**31 - 1, -(2**31))))
        edited.flat[dice.between(0, old.size - 1)] = number.astype(old.dtype)
    retyped = old.astype(dice.pick(("float64", "int64", "uint8", "bool", "float16")))
    flat = old.ravel()
    new = dice.pick((None, old[None], flat[1:], flat[:0], np.array(1), retyped, *[edited] * 4))
    return {key: x for key, x in (arrays | {name: new}).items() if x is not None}
