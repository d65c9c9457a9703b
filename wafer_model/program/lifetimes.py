"""When each buffer of a kernel occupies its memory."""

from wafer_model import isa
from wafer_model.program.instructions import Compute, FabricInstruction, Next, Wait
from wafer_model.program.kernel import Kernel

Lifetimes = dict[str, tuple[int, int]]
# A transfer that outlasts this many turns is not waited for in its loop at all.
_TURNS_WALKED = 2


def lifetimes(kernel: Kernel) -> Lifetimes:
    """The first and last instruction. A buffer lives through its loops and its transfers."""
    spans: Lifetimes = {}
    reach = {i: (a, b) for a, b in kernel.loops.items() for i in range(a, b + 1)}
    in_flight: dict[str, tuple[str, ...]] = {}
    for index, _ in kernel.trace(_TURNS_WALKED, 1):
        step = kernel.program[index]
        names = tuple(map(kernel.storage, step.reads + step.writes))
        if isinstance(step, Wait):
            names = in_flight.pop(step.token, ())
        elif isinstance(step, FabricInstruction) and step.token:
            in_flight[step.token] = names
        first, last = reach.get(index, (index, index))
        if isinstance(step, Next):
            # What is still in flight stays so into the next turn.
            start = kernel.nests[index][-1]
            for name in (name for names in in_flight.values() for name in names):
                spans[name] = min(spans[name][0], start), max(spans[name][1], index)
        for name in names:
            born, dead = spans.get(name, (first, last))
            # What was there before a repeat began is needed in its next turn too.
            around = (kernel.repeats[start] for start in kernel.nests[index] if born <= start)
            spans[name] = born, max(dead, next(around, last))
    lasting = {name for names in in_flight.values() for name in names}
    lasting |= {b.name for b in kernel.buffers if b.resident or (b.slots > 1 and not b.turns)}
    return {
        buffer.name: (0, len(kernel.program)) if buffer.name in lasting else spans[buffer.name]
        for buffer in kernel.buffers
        if buffer.resident or buffer.name in spans
    }


def overwritable(kernel: Kernel, spans: Lifetimes) -> list[tuple[str, str]]:
    """(input, output) pairs that may have one address: an elementwise instruction reads the
    input for the last time, and each element of it before writing that of the output."""
    pairs = []
    for index, step in enumerate(kernel.program):
        if isinstance(step, Compute) and isinstance(step.operation, isa.Elementwise):
            new, inputs = kernel.by_name[step.output], [kernel.by_name[x] for x in step.inputs]
            windowed = {old.source for old in inputs if old.kind == "window"}
            pairs += [
                (old.name, new.name)
                for old in inputs
                if new.kind == "temporary"
                and (old.tile, old.bytes_per_pe) == (new.tile, new.bytes_per_pe)
                and old.kind != "window"
                and old.name not in windowed
                and spans[old.name][1] == index == spans[new.name][0]
            ]
    return pairs
