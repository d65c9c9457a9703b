"""Which loops each op runs in. That follows from its operands, wherever it stands in the module.

An op is in a loop if it depends on the loop's turn or on a carried value, other than through
`nn.last`. So no rewrite can move an op into or out of a loop by mistake, and what is the same in
every turn stands outside by itself.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from dialects.nn import ops
from dialects.nn.regions import origin
from wafer_model.errors import Error

# Loops, the outermost first.
Nest = tuple[ops.ScanOp, ...]


class Body(NamedTuple):
    """A loop, and its ops and inner loops in an order in which they can run."""

    scan: ops.ScanOp
    members: list["Operation | Body"]


def scan_of(op: ops.CarryOp | ops.LastOp) -> ops.ScanOp:
    owner = origin(op.operands[0]).owner
    if isinstance(op, ops.LastOp):
        assert isinstance(owner, ops.CarryOp)
        return scan_of(owner)
    assert isinstance(owner, ops.ScanOp)
    return owner


class Loops:
    """`varies[op]` are the loops with whose turns an op's operands change. A scan, a carry and a
    last all belong to their own loop, though the result of a last is used outside it."""

    def __init__(self, module_ops: Iterable[Operation]) -> None:
        self.ops = list(module_ops)
        self.scans = [op for op in self.ops if isinstance(op, ops.ScanOp)]
        self.varies: dict[Operation, frozenset[ops.ScanOp]] = dict.fromkeys(self.ops, frozenset())
        # A loop runs again whenever anything that it uses has changed.
        self._outer: dict[ops.ScanOp, frozenset[ops.ScanOp]] = dict.fromkeys(
            self.scans, frozenset()
        )
        self._number = {scan: number for number, scan in enumerate(self.scans)}
        while self.scans and self._spread():
            pass
        self._nests: dict[ops.ScanOp, Nest] = {}
        for scan in self.scans:
            self._nests[scan] = (*self._nest(self._outer[scan]), scan)

    def _spread(self) -> bool:
        before = dict(self._outer)
        for op in self.ops:
            found = frozenset([op] if isinstance(op, ops.ScanOp) else []).union(
                *(self.changes_with(origin(x).owner) for x in op.operands)
            )
            self.varies[op] = found
            if found:
                inner = max(found, key=self._number.__getitem__)
                self._outer[inner] |= found - {inner}
                if isinstance(op, ops.CarryOp | ops.LastOp) and inner is not scan_of(op):
                    raise Error(f"{op.name} from {op.layer!r} uses a value of an inner loop")
        for scan in reversed(self.scans):
            if outer := self._outer[scan]:
                parent = max(outer, key=self._number.__getitem__)
                self._outer[parent] |= outer - {parent}
        return before != self._outer

    def changes_with(self, op: object) -> frozenset[ops.ScanOp]:
        """The loops with whose turns an op's result changes."""
        if isinstance(op, ops.LastOp):
            return self._outer[scan_of(op)]
        return self.varies.get(op, frozenset())  # pyright: ignore

    def _nest(self, scans: frozenset[ops.ScanOp]) -> Nest:
        return self._nests[max(scans, key=self._number.__getitem__)] if scans else ()

    def nest(self, op: Operation) -> Nest:
        return self._nest(self.varies[op])

    def times(self, op: Operation) -> int:
        """How often an op runs in a step."""
        total = 1
        for scan in self.nest(op):
            total *= scan.record.count
        return total

    def tree(self, order: Sequence[Operation] | None = None) -> list[Operation | Body]:
        """The ops, with each loop's gathered where its last one stands in `order`, or just before
        the first use of its results. A body begins with its carries and ends with its lasts."""
        return self._arranged(list(self.ops if order is None else order), 0)

    def _arranged(self, members: list[Operation], depth: int) -> list[Operation | Body]:
        inner: dict[Operation, list[Operation]] = {}
        unit: dict[object, Operation] = {}
        for op in members:
            nest = self.nest(op)
            unit[op] = nest[depth] if len(nest) > depth else op
            inner.setdefault(unit[op], []).append(op)
        found: dict[Operation, Operation | Body] = {}
        waiting = [unit[op] for op in reversed(members) if inner[unit[op]][-1] is op]
        while waiting:
            if (key := waiting[-1]) not in found:
                used = (unit.get(origin(x).owner) for op in inner[key] for x in op.operands)
                if needed := [
                    x for x in dict.fromkeys(used) if x and x is not key and x not in found
                ]:
                    waiting += reversed(needed)
                    continue
                found[key] = key
                if isinstance(key, ops.ScanOp) and len(self.nest(key)) > depth:
                    found[key] = self._body(key, inner[key], depth + 1)
            waiting.pop()
        return list(found.values())

    def _body(self, scan: ops.ScanOp, members: list[Operation], depth: int) -> Body:
        def place(member: Operation | Body) -> int:
            return isinstance(member, ops.LastOp) - isinstance(member, ops.CarryOp)

        rest = [op for op in members if op is not scan]
        return Body(scan, sorted(self._arranged(rest, depth), key=place))


def flattened(members: Iterable[Operation | Body]) -> list[Operation]:
    found: list[Operation] = []
    for member in members:
        found += [member.scan, *flattened(member.members)] if isinstance(member, Body) else [member]
    return found
