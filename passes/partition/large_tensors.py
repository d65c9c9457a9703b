"""Loops around the tensors that dwarf a layer's activations, so that none of them is ever whole.

Attention's scores and a language model's logits are such tensors, but they are found by size alone.
Each smaller result of theirs is computed in chunks from what came before them. So a backward pass
computes the scores again in the loop of their gradient, and keeps none from the forward pass.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from dialects import nn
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
from passes.partition.cutting import Cut, divisors, split_by_operand
from passes.partition.editing import fed_values, is_product, replace_values
from passes.partition.streaming.sides import optimizer_ops, weight_ops
from wafer_model import isa
from wafer_model.isa.operation import ceil_div

# A large tensor has over so many times the elements of a layer's activations, which a
# feed-forward layer's seldom has. A chunk is not made smaller than the second multiple.
_LEAST_RATIO, _CHUNK_RATIO = 4, 2
# Where one axis is too short, a loop over another goes inside: samples, heads and then queries.
_MOST_DEPTH = 3
# So many counts of chunks are compared, from the least that is enough.
_MOST_COUNTS = 4
# A tensor that is dealt out changes its layout in a flow. One that stays whole is only gathered.
_FLOW_COST = 64


@dataclass(frozen=True)
class ChunkLargePass(ModulePass):
    name = "chunk-large-tensors"
    most_elements: int = 1 << 20

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        activations = _activation_size(op)
        most, chunk = (
            max(self.most_elements, n * activations) for n in (_LEAST_RATIO, _CHUNK_RATIO)
        )
        for _ in range(_MOST_DEPTH):
            loops, replacements = Loops(op.ops), {}
            for region in list(_LargeTensors(op, loops, most, chunk).regions()):
                replacements |= run_in_chunks(region, loops, "chunks")
            if not replacements:
                return
            replace_values(op, replacements)


def _size(value: SSAValue) -> int:
    return nn.spec_of(value).size


def _activation_size(module: ModuleOp) -> int:
    """The most elements on the narrow side of any product with a weight."""
    fed = fed_values(module)
    return max(
        (
            min(_size(x), _size(op.results[0]))
            for op in module.ops
            if is_product(op) and not fed.issuperset(op.operands)
            for x in fed.intersection(op.operands)
        ),
        default=0,
    )


class _Choice(NamedTuple):
    """One way to cut a result. `forms` are those that it asks of the values inside the loop.
    `whole` are the tensors that every turn reads or adds to, and `dealt` those that are dealt out
    among the turns or collected from them."""

    result: Form
    operands: Forms
    forms: dict[SSAValue, Form]
    whole: set[SSAValue]
    dealt: dict[SSAValue, Cut]


class _LargeTensors:
    """`inner` are the large tensors and the small ones between them, such as a row's maximum."""

    def __init__(self, module: ModuleOp, loops: Loops, most: int, chunk: int) -> None:
        self.loops, self.most, self.chunk = loops, most, chunk
        stored = weight_ops(module) | optimizer_ops(module)
        self.ops = [op for op in loops.ops if isinstance(op, nn.ComputeOp) and op not in stored]
        self.generated = self._generated()
        self.large = self._large()
        self.inner = self.large | self._between()

    def _generated(self) -> set[SSAValue]:
        """What light ops stretch from smaller tensors, such as a mask. A chunk is made anew."""
        found: set[SSAValue] = set()
        for op in self.ops:
            light = not is_product(op) and not isinstance(op.record, isa.Gather | isa.Concat)
            if light and all(x in found or _size(x) < _size(op.result) for x in op.operands):
                found.add(op.result)
        return found

    def _large(self) -> set[SSAValue]:
        """Leaves out what is whole in any case: weights, their gradients, stacks and outputs."""
        kept = {x for op in set(self.loops.ops).difference(self.ops) for x in op.operands}
        for op in reversed(self.ops):
            if op.result in kept and not is_product(op):
                kept.update(x for x in op.operands if _size(x) > self.most)
        found: set[SSAValue] = set()
        for op in self.ops:
            if _size(op.result) > self.most and op.result not in kept:
                others = [x for x in op.operands if _size(x) > self.most and x not in found]
                if is_product(op) or not others or not found.isdisjoint(op.operands):
                    found.add(op.result)
        return found

    def _between(self) -> set[SSAValue]:
        after = set(self.large)
        for op in self.ops:
            if not is_product(op) and not after.isdisjoint(op.operands):
                after.add(op.result)
        before = set(self.large)
        for op in reversed(self.ops):
            if op.result in before:
                before.update(after.intersection(op.operands))
        return before

    def _is_member(self, op: Operation) -> bool:
        touches = not self.large.isdisjoint(op.operands)
        return isinstance(op, nn.ComputeOp) and (touches or op.result in self.inner)

    def _cone(self, result: SSAValue) -> set[SSAValue]:
        """The inner values that lead to a result."""
        found: set[SSAValue] = set()
        waiting = [result]
        while waiting:
            op = waiting.pop().owner
            assert isinstance(op, Operation)
            waiting += (new := self.inner.intersection(op.operands) - found)
            found |= new
        return found

    def _groups(self) -> list[dict[SSAValue, set[SSAValue]]]:
        """Results with their cones. Those that need the same product share a loop, unless one
        waits for another; results behind equally many others cannot."""
        behind: dict[SSAValue, int] = {}
        results: set[SSAValue] = set()
        groups: dict[object, dict[SSAValue, set[SSAValue]]] = {}
        for op in self.loops.ops:
            member = self._is_member(op)
            depth = max(
                (
                    behind[x] + (x in results and not (member and x in self.inner))
                    for x in op.operands
                ),
                default=0,
            )
            behind |= dict.fromkeys(op.results, depth)
            if not member or (result := op.results[0]) in self.large:
                continue
            if result in self.inner and all(self._is_member(x.operation) for x in result.uses):
                continue
            results.add(result)
            cone = self._cone(result)
            keys = [(x, depth, self.loops.nest(op)) for x in cone if is_product(x.owner)]
            shared = {id(groups[key]): groups[key] for key in keys if key in groups}
            group = {x: found for other in shared.values() for x, found in other.items()}
            group[result] = cone
            groups = {key: group if id(old) in shared else old for key, old in groups.items()}
            groups |= dict.fromkeys([*keys, result], group)
        order = {x: number for number, x in enumerate(behind)}
        distinct = {id(group): group for group in groups.values()}.values()
        return [dict(sorted(group.items(), key=lambda x: order[x[0]])) for group in distinct]

    def regions(self) -> Iterator[Region]:
        computed: frozenset[SSAValue] = frozenset()
        for group in self._groups():
            cone = set[SSAValue]().union(*group.values())
            if self.large.isdisjoint(cone):
                continue
            needed = ceil_div(max(map(_size, cone)), self.chunk)
            sizes = {n for x in cone & self.large for n in nn.spec_of(x).shape}
            counts = sorted({d for n in sizes for d in divisors(n)} - {1})
            enough = [n for n in counts if n >= needed]
            found = [x for n in enough[:_MOST_COUNTS] for x in self._cuts(group, cone, n)]
            for count in reversed([n for n in counts if n < needed]):
                found = found or list(self._cuts(group, cone, count))
            if found:
                yield replace(min(found, key=lambda entry: entry[0])[1], again=computed)
                computed |= cone

    def _cuts(
        self, group: dict[SSAValue, set[SSAValue]], cone: set[SSAValue], count: int
    ) -> Iterator[tuple[tuple[int, int], Region]]:
        """Each way to cut a group in `count` chunks, and the elements that its turns go through."""
        within = frozenset(self.loops.nest(_owner(next(iter(group)))))
        inside = {x.owner for x in (*cone, *self.generated, *group)}

        def region(choices: dict[SSAValue, _Choice]) -> Region:
            terms = {_owner(x): c.operands for x, c in choices.items() if isinstance(c.result, str)}
            forms: dict[SSAValue, Form] = {x: choice.result for x, choice in choices.items()}
            return Region(forms, terms, inside, Chunks(count), within)

        def choices(result: SSAValue) -> Iterator[_Choice]:
            for form, operands in self._result_forms(result, group[result], count):
                ends = (set(), {result: form}) if isinstance(form, Cut) else ({result}, {})
                choice = _Choice(form, operands, {}, *ends)
                for value, wanted in demands(region({result: choice}), self.loops).items():
                    if value in cone:
                        (form, forms), *others = wanted.items()
                        if others or forms is None:
                            break
                        choice.forms[value] = form
                    elif list(wanted) == [None]:
                        choice.whole.add(value)
                    else:
                        cuts = (cut for cut, forms in wanted.items() if forms is None)
                        choice.dealt.update((value, x) for x in cuts if isinstance(x, Cut))
                else:
                    yield choice

        options = {result: list(choices(result)) for result in group}
        for first in next(iter(options.values())):
            chosen, forms = {}, dict(first.forms)
            for result, others in options.items():
                fits = (c for c in others if all(forms.get(x, f) == f for x, f in c.forms.items()))
                if choice := next(fits, None):
                    chosen[result] = choice
                    forms |= choice.forms
            if len(chosen) == len(group):
                whole = {x for choice in chosen.values() for x in choice.whole}
                dealt = {x: cut for choice in chosen.values() for x, cut in choice.dealt.items()}
                moved = _FLOW_COST * sum(map(_size, dealt))
                # Short axes, such as samples and heads, pick a stretch of PEs, and should stay.
                length = min((nn.spec_of(x).shape[cut.axis] for x, cut in dealt.items()), default=0)
                cost = count * (self.chunk + sum(map(_size, whole))) + moved
                yield (cost, -length), region(chosen)

    def _result_forms(
        self, result: SSAValue, cone: set[SSAValue], count: int
    ) -> Iterator[tuple[Form, Forms]]:
        op = result.owner
        assert isinstance(op, nn.ComputeOp)
        number, operand = next((n, x) for n, x in enumerate(op.operands) if x in cone)
        outers = sorted({1, *(n for x in cone for n in nn.spec_of(x).shape)})
        for axis, size in enumerate(nn.spec_of(operand).shape):
            for outer in (n for n in outers if size % (n * count) == 0):
                if split := split_by_operand(op, number, Cut(axis, outer), count):
                    yield forms_of(op, split)


def _owner(value: SSAValue) -> Operation:
    assert isinstance(value.owner, Operation)
    return value.owner
