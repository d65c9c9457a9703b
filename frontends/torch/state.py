"""Which of a traced step's tensors are state, and what they are called."""

import functools
import warnings

import torch

from dialects.diagnostics import Error
from frontends.torch.graph import ancestors
from frontends.torch.nesting import leaves
from frontends.torch.recorder import USE_WHERE, Recorder, TracedFunction, is_traced
from frontends.torch.slots import Rebinding


def find_updates(recorder: Recorder) -> list[Rebinding]:
    """Gives what the step left in Python that cannot be state."""
    graph, leftovers = recorder.graph, []
    for held in graph.held:
        held.update = recorder.written(held)
    for rebinding in recorder.slots.rebindings():
        name, old, new, incidental, _ = rebinding
        alike = all(map(torch.is_tensor, (old, new))) and old.shape == new.shape
        if alike and old.dtype == new.dtype and (recorder.find(old) or not incidental):
            recorder.held(old).update = recorder.node_of(new)
        elif type(old) in (int, float) and type(new) in (int, float) and old != new:
            finding = f"{graph.title}: a compiled step cannot change the Python number {name}."
            if not incidental:
                raise Error(f"{finding} Keep it in a tensor, or change it between steps.")
            warnings.warn(f"{finding} If results depend on it, make it a buffer.", stacklevel=2)
        elif not all(map(recorder.is_constant, filter(is_traced, leaves(new).values()))):
            leftovers.append(rebinding)
    return leftovers


def name_tensors(recorder: Recorder) -> None:
    graph = recorder.graph
    taken = set(graph.inputs)
    for name, tensor in recorder.slots.tensors():
        if not is_traced(tensor) and (held := recorder.find(tensor)) and not held.name:
            held.name, held.tensor = name, tensor
    memories = [held.tensor.untyped_storage()._cdata for held in graph.held]
    for number, held in enumerate(graph.held):
        if not held.name or held.name in taken:
            held.name = f"{held.name or 'tensor'}_{number}"
        taken.add(held.name)
        if held.update and held in recorder.specialized_on:
            raise Error(
                f"{graph.title}, at {recorder.specialized_on[held]}: Python reads the value of "
                f"{held.name}, which changes from step to step. {USE_WHERE}."
            )
        sharing = (x for x, memory in zip(graph.held, memories) if memory == memories[number])
        if held.update and any(x is not held and _overlap(x.tensor, held.tensor) for x in sharing):
            raise Error(
                f"{graph.title}: the step writes to {held.name}, and another tensor that it uses "
                "is a view of the same memory. Take that view inside the step."
            )


def _overlap(*tensors: torch.Tensor) -> bool:
    def end(x: torch.Tensor) -> int:
        return int(x.storage_offset()) + sum((n - 1) * step for n, step in zip(x.shape, x.stride()))

    return max(int(x.storage_offset()) for x in tensors) <= min(map(end, tensors))


def refuse_if_read_again(
    leftovers: list[Rebinding], step: TracedFunction, recorder: Recorder
) -> None:
    """A tensor kept only for inspection is harmless. One that the next step reads is not."""
    if not leftovers:
        return
    graph = recorder.graph
    kept = functools.reduce(dict.__or__, (leaves(x.new, x.name) for x in leftovers))
    names = {recorder.node_of(x): name for name, x in kept.items() if is_traced(x)}
    inputs = dict(graph.inputs)
    results = [recorder.node_of(x) for x in step(recorder).values()]
    results += [node for held in graph.held if (node := recorder.written(held))]
    earlier = {held.update for held in graph.held if held.update}
    graph.inputs = inputs
    for node in ancestors(results, earlier):
        if node in names and node not in earlier:
            raise Error(
                f"{graph.title}: a step makes {names[node]} and the next one reads it, but state "
                "must exist before the first step, in a shape that stays. Create it beforehand, "
                "as a buffer."
            )
