"""The weights that stand beside the IR: each is a type, and a source or a recipe of folds."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from wafer_model import isa
from wafer_model.errors import Error
from wafer_model.isa import DTYPES, FLOATS, TensorSpec
from wafer_model.records import to_plain

MOST_PRINTED_ELEMENTS = 64
# Up to this size, a fold is computed at once, and integers are a table whose values passes may use.
MOST_SMALL_ELEMENTS = 1024


class Fold(NamedTuple):
    operation: isa.Operation
    operands: tuple["Weight", ...]


class Weight:
    """`array` is its values, or the fold that gives them. With None it compiles all the same.

    `repeats` are the axes along which the model itself has stretched it. They follow from the
    folds alone, and never from the values. An `opaque` weight is one whose values another compile
    of the model might lack, so it is never compared with another.
    """

    def __init__(
        self,
        spec: TensorSpec,
        array: np.ndarray | Fold | None,
        repeats: tuple[int, ...] = (),
        opaque: bool = False,
    ) -> None:
        self.spec, self._source, self.repeats = spec, array, repeats
        self.opaque = opaque or array is None
        # The integer tables that were folded from an opaque weight, by their recipes.
        self._tables: dict[Hashable, Weight] = {}

    @property
    def identity(self) -> Hashable:
        """Only small integer tables are compared: floats are data."""
        if self.opaque or not _is_table(self.spec):
            return self
        return self.spec, self.values().tobytes()

    @property
    def has_values(self) -> bool:
        return self._source is not None

    @property
    def array(self) -> np.ndarray | None:
        """Follows the recipe when first asked, and then lets go of it."""
        pending: list[Weight] = [self]
        while pending:
            weight = pending.pop()
            if isinstance(fold := weight._source, Fold):
                if waiting := [x for x in fold.operands if isinstance(x._source, Fold)]:
                    pending += [weight, *waiting]
                else:
                    arrays = [x.values() for x in fold.operands]
                    weight._source = isa.evaluate(fold.operation, arrays, weight.spec)
        assert not isinstance(self._source, Fold)
        return self._source

    def values(self) -> np.ndarray:
        if (array := self.array) is None:
            raise Error(
                f"a {self.spec} weight has no values, and this needs them. Give the model with "
                "its weights. In IR text, write `values = [...]`."
            )
        return array

    def plain_values(self) -> dict[str, Any]:
        if not self.has_values or self.spec.size > MOST_PRINTED_ELEMENTS:
            return {}
        flat = self.values().ravel()
        if self.spec.dtype in FLOATS:
            # The shortest digits that give the same float32.
            return {"values": to_plain([float(str(x)) for x in flat.astype(np.float32)])}
        return {"values": flat.tolist()}


def is_data(spec: TensorSpec) -> bool:
    """Whether this is the type of a weight, as opposed to a scalar or a small table of integers."""
    return spec.size > (1 if spec.dtype in FLOATS else MOST_SMALL_ELEMENTS)


def _is_table(spec: TensorSpec) -> bool:
    return spec.dtype not in FLOATS and not is_data(spec)


def folded(operation: isa.Operation, operands: Sequence[Weight], spec: TensorSpec) -> Weight:
    """The result of an operation on weights. It has values if they all do."""
    if not all(x.has_values for x in operands):
        source = None
    elif all(x.spec.size <= MOST_SMALL_ELEMENTS for x in operands):
        source = isa.evaluate(operation, [x.values() for x in operands], spec)
    else:
        source = Fold(operation, tuple(operands))
    opaque = [x for x in operands if x.opaque]
    weight = Weight(spec, source, _repeats(operation, operands, spec), bool(opaque))
    if opaque and _is_table(spec):
        # Equal recipes give equal tables, whatever the values.
        return opaque[0]._tables.setdefault((operation, *(x.identity for x in operands)), weight)
    return weight


def _repeats(
    operation: isa.Operation, operands: Sequence[Weight], spec: TensorSpec
) -> tuple[int, ...]:
    """NumPy repeats elements by a stride of 0, so the operation is tried on blank operands."""
    stretches = isinstance(operation, isa.Broadcast | isa.Iota)
    keeps = isinstance(operation, isa.View) and operands[0].repeats
    if not (stretches or keeps) or spec.size > MOST_SMALL_ELEMENTS:
        return ()
    strides = isa.evaluate(operation, list(map(_blank, operands)), spec).strides
    return tuple(axis for axis, size in enumerate(spec.shape) if size > 1 and not strides[axis])


def _blank(weight: Weight) -> np.ndarray:
    shape = weight.spec.shape
    small = [1 if axis in weight.repeats else size for axis, size in enumerate(shape)]
    return np.broadcast_to(np.zeros(small, DTYPES[weight.spec.dtype]), shape)


def weight_from_plain(spec: TensorSpec, values: list[float] | tuple[float, ...] | None) -> Weight:
    if values is None:
        return Weight(spec, None)
    if len(values) != spec.size:
        raise Error(f"{spec} needs {spec.size} values, not {len(values)}")
    return Weight(spec, np.array(values).astype(DTYPES[spec.dtype]).reshape(spec.shape))
