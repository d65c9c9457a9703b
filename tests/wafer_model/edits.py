"""Small edits to a kernel's loops, tokens, windows and collectives."""

import dataclasses
import typing
from dataclasses import replace

from wafer_model.program.instructions import Algorithm, Compute, Wait
from wafer_model.program.layout import levels, nested


def _near(field, value, kernel):
    """Other values for a field of an instruction, a buffer or a split."""
    tokens = {getattr(step, "token", "") for step in kernel.program}
    names = {
        "axis": "xyt",
        "token": sorted({"", "stray", *tokens}),
        "algorithm": typing.get_args(Algorithm),
        "combine": ("add", "max"),
        "kind": ("temporary", "window"),
    }
    if field in ("buffer", "source", "output") and value in kernel.by_name:
        spec = kernel.by_name[value].spec
        return [other.name for other in kernel.buffers if other.spec == spec]
    if type(value) is int and field not in ("address", "table_bytes", "color"):
        return [value - 1, value + 1, value * 2]
    return [not value] if type(value) is bool else names.get(field, ())


def _variants(record, kernel):
    for field in dataclasses.fields(record):
        old = getattr(record, field.name)
        for new in dict.fromkeys(_near(field.name, old, kernel)):
            if new != old:
                yield f"{field.name}={new!r}", replace(record, **{field.name: new})


def _put(items, index, *new):
    return (*items[:index], *new, *items[index + 1 :])


def _recut(buffer, old, new):
    splits = (nested([new if x == old else x for x in levels(split)]) for split in buffer.splits)
    return replace(buffer, splits=tuple(splits))


def _buffer_edits(kernel):
    found = {}
    for index, buffer in enumerate(kernel.buffers):
        for what, new in _variants(buffer, kernel):
            yield f"{buffer.name}: {what}", _put(kernel.buffers, index, new)
        for level in (level for split in buffer.splits for level in levels(split)):
            found[level] = None
            for what, new in _variants(level, kernel):
                edited = _recut(buffer, level, new)
                yield f"{buffer.name}, {level.axis}: {what}", _put(kernel.buffers, index, edited)
    # The same change in every buffer, so that they still match one another.
    for level in found:
        for what, new in _variants(level, kernel):
            yield f"every {level}: {what}", [_recut(b, level, new) for b in kernel.buffers]


def _program_edits(kernel):
    program = kernel.program
    for index, step in enumerate(program):
        place, rest = f"{index} ({step.mnemonic})", _put(program, index)
        yield f"{place} dropped", rest
        yield f"{place} after a stray wait", _put(program, index, Wait("stray"), step)
        yield f"{place} twice", _put(program, index, step, step)
        for to in {index - 2, index - 1, index + 1, index + 2} & set(range(len(program))):
            yield f"{place} moved to {to}", (*rest[:to], step, *rest[to:])
        for what, new in _variants(step, kernel):
            yield f"{place}: {what}", _put(program, index, new)
        if getattr(step, "token", None) == "":
            started = replace(step, token="new")
            yield f"{place} awaited a turn later", _put(program, index, Wait("new"), started)
        for position, name in enumerate(step.inputs if isinstance(step, Compute) else ()):
            for other in set(_near("buffer", name, kernel)) - {name}:
                new = replace(step, inputs=_put(step.inputs, position, other))
                yield f"{place} reads {other} for {name}", _put(program, index, new)


def edits_of(kernel):
    """Each edited kernel, by a description of its edit."""
    found = {what: kernel.with_contents(new, kernel.program) for what, new in _buffer_edits(kernel)}
    found |= {
        what: kernel.with_contents(kernel.buffers, new) for what, new in _program_edits(kernel)
    }
    return dict(sorted(found.items()))
