"""Micro-batches: a loop over parts of the batch, around all that follows the batch.

Sums over the batch, such as gradients, are added up over the turns, so what uses them, such as the
optimizer, stays outside.
"""

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from dialects import nn
from dialects.diagnostics import Error
from dialects.nn.loops import Loops
from passes.partition.chunk_loop import (
    Chunks,
    Form,
    Forms,
    Region,
    demands,
    forms_of,
    run_in_chunks,
)
from passes.partition.cutting import Cut, split_by_operand
from passes.partition.editing import Inserter, is_zeros, last_of, operation_of, replace_values
from passes.partition.replicas import batch_of
from wafer_model import isa

# A loss that needs a mean over the batch before its gradient costs one more forward pass.
_MOST_LOOPS = 2
# Work on labels and masks, which is cheap to do whole, stays within so many times an input's size.
_LIGHT_GROWTH = 2


class BatchIsWhole(Error):
    """The samples of a batch depend on one another."""

    def __init__(self, op: Operation) -> None:
        layer = op.layer if isinstance(op, nn.NnOp) else ""
        self.cause = (
            f"{op.name}{f' in {layer!r}' * bool(layer)} needs the whole batch at once, as a batch "
            "norm does"
        )
        super().__init__(
            f"micro_batch: {self.cause}, so the batch cannot be split. Use a smaller batch, or "
            "layers that treat each sample alone, such as a layer norm."
        )


@dataclass(frozen=True)
class MicroBatchPass(ModulePass):
    """`batch` is the first dimension of the inputs to split; 0 takes that of the first input."""

    name = "micro-batch"
    size: int = 1
    batch: int = 0

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _split_batch(op, self.size, self.batch or batch_of(op))


def _split_batch(module: ModuleOp, size: int, batch: int) -> None:
    """Runs `size` samples in each turn, and any remainder after the loop.

    That makes one loop, or two if a sum must be known first, or none if nothing is worth a loop.
    """
    if size >= batch:
        return
    _separate_scatters(module)
    common = math.gcd(size, batch)
    chunks, loops = Chunks(batch // common, size // common), Loops(module.ops)
    batched = _Batched(loops, batch, chunks.units)
    inside = {op for op in loops.ops if op not in batched.terms and op not in batched.barriers}
    replacements: dict[SSAValue, SSAValue] = {}
    computed: set[SSAValue] = set()
    for results in batched.results():
        earlier = {x.owner for x in replacements}
        terms = {op: forms for op, forms in batched.terms.items() if op not in earlier}
        region = Region(results, terms, inside, chunks, again=computed)
        replacements |= run_in_chunks(region, loops, "micro_batches")
        computed = set(demands(region, loops))
    replace_values(module, replacements)


def _separate_scatters(module: ModuleOp) -> None:
    """A tied embedding's gradient becomes two sums, so that neither waits for the other."""
    loops = Loops(module.ops)
    for op in (op for op in loops.ops if isinstance(op, nn.ComputeOp)):
        if (
            op.record == isa.Scatter(0, "add")
            and not loops.varies[op]
            and not is_zeros(op.operands[0])
        ):
            b = Inserter(op)
            b.layer = op.layer
            table, *rest = map(b.of, op.operands)
            added = table + b.apply(op.record, b.filled(0, table.spec), *rest)
            op.result.replace_all_uses_with(added.ssa)
            module.body.block.erase_op(op)


def _linear_forms(op: Operation, terms: list[bool]) -> Forms | None:
    """The operands' forms with which an op on terms of sums gives a term of its own result."""
    operation, every = operation_of(op), [True] * len(terms)
    name = operation.name if operation else ""
    floats = all(nn.spec_of(x).dtype in isa.FLOATS for x in (*op.operands, *op.results))
    moves = isinstance(op, nn.LastOp) or isinstance(
        operation, isa.View | isa.Broadcast | isa.Concat
    )
    if isinstance(op, nn.CarryOp):
        linear = [False, True]
    elif isinstance(operation, isa.Pad):
        linear = [operation.value == 0]
    elif isinstance(operation, isa.Reduce):
        linear = [operation.combine == "add"]
    elif moves or name in ("add", "sub", "neg", "copy") or (name == "convert" and floats):
        linear = every
    elif name == "mul" or isinstance(operation, isa.Product):
        linear = [terms[0], not terms[0]]
    elif name == "gather" or (name == "div" and floats):
        linear = [True, False]
    elif name == "select":
        linear = [False, True, True]
    elif isinstance(operation, isa.Scatter) and operation.combine in ("set", "add"):
        linear = [True, False, True]
    else:
        return None
    if any(term and not allowed for term, allowed in zip(terms, linear)):
        return None
    return tuple("add" if allowed else None for allowed in linear)


class _Batched:
    """Follows the batch from the inputs. Inside a loop of the model a sum over the batch stays a
    term, which only linear ops may use, until it leaves that loop."""

    def __init__(self, loops: Loops, batch: int, units: int) -> None:
        self.loops, self.units = loops, units
        inputs = [op.result for op in loops.ops if isinstance(op, nn.InputOp)]
        inputs = [x for x in inputs if nn.spec_of(x).shape[:1] == (batch,)]
        self.light_size = _LIGHT_GROWTH * max((nn.spec_of(x).size for x in inputs), default=0)
        self.forms: dict[SSAValue, Form] = dict.fromkeys(inputs, Cut(0))
        self.light = set(inputs)
        # The ops that end the loops which must have run before a value can be computed.
        self.waits: dict[SSAValue, tuple[Operation, ...]] = {}
        # A carry learns of the batch from the end of its loop, and so in a later sweep.
        while self._sweep() and loops.scans:
            pass

    def _sweep(self) -> bool:
        before = dict(self.forms), dict(self.waits)
        self.terms: dict[Operation, Forms] = {}
        # Ops that need the batch whole, and for what follows from one, which it is.
        self.barriers: set[Operation] = set()
        self.behind: dict[SSAValue, Operation] = {}
        self.wanted: dict[SSAValue, Form] = {}
        for op in self.loops.ops:
            if op.operands:
                self._visit(op)
        return before != (self.forms, self.waits)

    def results(self) -> list[dict[SSAValue, Form]]:
        """What each loop gives, in their order."""
        found: dict[int, dict[SSAValue, Form]] = {}
        for value, form in self.wanted.items():
            waits = self.waits[value]
            if len(waits) >= _MOST_LOOPS:
                raise BatchIsWhole(waits[0])
            found.setdefault(len(waits), {})[value] = form
        return [found[number] for number in sorted(found)]

    def _form(self, value: SSAValue) -> Form:
        """As its users see it: a sum that is in no loop of the model is complete."""
        form = self.forms.get(value)
        return None if isinstance(form, str) and value in self.wanted else form

    def _waits(self, value: SSAValue) -> tuple[Operation, ...]:
        waits, op = self.waits.get(value, ()), value.owner
        if value in self.wanted and self._form(value) is None and isinstance(op, Operation):
            return (*waits, op)[: _MOST_LOOPS + 1]
        return waits

    def _visit(self, op: Operation) -> None:
        sources = [*op.operands, *([last_of(op).value] if isinstance(op, nn.CarryOp) else [])]
        given: list[Form] = [self._form(x) for x in sources]
        waits = max(map(self._waits, sources), key=len)
        heavy = [x for x, form in zip(sources, given) if form and x not in self.light]
        barrier = next((self.behind[x] for x in sources if x in self.behind), None)
        form = self._follow(op, sources, given) if any(given) and not barrier else None
        cheap = not heavy and self._is_small(op)
        if any(given) and (form is None or (cheap and isinstance(form, str))):
            form = None
            self.terms.pop(op, None)
            self.barriers.add(op)
            if heavy and self.loops.varies[op]:
                raise BatchIsWhole(op)
            self.wanted |= {x: self.forms[x] for x in heavy}
            if heavy:
                barrier, waits = barrier or op, (*waits, op)[: _MOST_LOOPS + 1]
        if barrier and isinstance(operation_of(op), isa.Product):
            raise BatchIsWhole(barrier)
        for result in op.results:
            self.forms[result], self.waits[result] = form, waits
            self.light.discard(result)
            if cheap and form:
                self.light.add(result)
            if barrier:
                self.behind[result] = barrier
            if isinstance(form, str) and not self.loops.changes_with(op):
                self.wanted[result] = form

    def _is_small(self, op: Operation) -> bool:
        small = all(nn.spec_of(x).size <= self.light_size for x in op.results)
        return small and not self.loops.varies[op] and not isinstance(operation_of(op), isa.Product)

    def _follow(self, op: Operation, sources: list[SSAValue], given: list[Form]) -> Form:
        """The result's form, or None if the op needs its operands whole."""
        cuts = [(n, cut) for n, cut in enumerate(given) if isinstance(cut, Cut)]
        terms = [isinstance(form, str) for form in given]
        if not cuts:
            terms = [False, True] if isinstance(op, nn.CarryOp) else terms
            forms = _linear_forms(op, terms) if set(given) <= {"add", None} else None
            if forms:
                self.terms[op] = forms
            return "add" if forms else None
        # What is light can be had in any form.
        cuts = [(n, cut) for n, cut in cuts if sources[n] not in self.light] or cuts
        if isinstance(op, nn.CarryOp | nn.LastOp):
            agree = len({cut for _, cut in cuts}) == 1 and not any(terms)
            return cuts[0][1] if agree else None
        if not isinstance(op, nn.ComputeOp):
            return None
        split = split_by_operand(op, *cuts[0], self.units)
        if not split or any(split.operands[n] != cut for n, cut in cuts):
            return None
        result, forms = forms_of(op, split)
        if any(term and form != wanted for term, form, wanted in zip(terms, given, forms)):
            return None
        if split.result is None:
            self.terms[op] = forms
        return result
