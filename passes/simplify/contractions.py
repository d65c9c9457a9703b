"""Folds the renaming of axes into contractions, whose equations can say it for free."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.nn import Builder, Value, isa
from passes.simplify.axes import peel
from passes.simplify.rewriter import Rewriter, has_one_user, layer_of
from passes.simplify.views import merge_views

_UNNAMED = "_"


@dataclass(frozen=True)
class FoldViewsIntoContractions(ModulePass):
    """Folds transposes and unit reshapes of operands, and transposes of results."""

    name = "nn-fold-views-into-contractions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Rewriter(op, merge_views).sweep(_fold)


def _fold(b: Rewriter, operation: isa.Operation, operands: Sequence[Value]) -> Value | None:
    if isinstance(operation, isa.Contract):
        return _fold_operands(b, operation, operands)
    if isinstance(operation, isa.Transpose) and has_one_user(operands[0]):
        contract, factors = operands[0].producer
        if isinstance(contract, isa.Contract):
            x, y, out = contract.terms
            moved = "".join(out[axis] for axis in operation.perm)
            with b.in_layer(layer_of(operands[0])):
                return b.contract(f"{x},{y}->{moved}", *factors)
    return merge_views(b, operation, operands)


def _fold_operands(b: Rewriter, contract: isa.Contract, operands: Sequence[Value]) -> Value | None:
    *terms, out = contract.terms
    values = list(operands)
    for side, x in enumerate(operands):
        view = peel(x)
        # Other views would come back as a reshape of the operand or the result.
        if view.reorders or view.source.rank <= x.rank:
            letters = dict(zip(view.axes, terms[side]))
            values[side] = view.source
            terms[side] = "".join(letters.get(axis, _UNNAMED) for axis in range(view.source.rank))
    if all(new is old for new, old in zip(values, operands)):
        return None
    return contract_loosely(b, values, terms, out)


def contract_loosely(b: Builder, values: Sequence[Value], terms: Sequence[str], out: str) -> Value:
    """Allows a letter in just one term: it is summed in an operand, and has size 1 in `out`."""
    factors, kept_terms = [], []
    for x, term, other in zip(values, terms, reversed(terms)):
        shared = set(other + out) - {_UNNAMED}
        lone = [axis for axis, letter in enumerate(term) if letter not in shared]
        factors.append(b.reduce("add", x, lone) if lone else x)
        kept_terms.append("".join(letter for letter in term if letter in shared))
    sizes = dict(zip("".join(kept_terms), factors[0].shape + factors[1].shape))
    made = "".join(letter for letter in out if letter in sizes)
    product = b.contract(f"{','.join(kept_terms)}->{made}", *factors)
    return b.reshape(product, [sizes.get(letter, 1) for letter in out])
