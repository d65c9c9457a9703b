"""Prices all of a group's candidate tilings at once, by what lowering would emit for them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from passes.analysis.graph import COPY, Edge, Node, repeated_for
from passes.sizing.candidates import Candidates
from wafer_model.isa import Elementwise, Narrow, TensorSpec
from wafer_model.isa.operation import Access, Count, ceil_div, volume
from wafer_model.program.kernel import word_aligned
from wafer_model.program.layout import AXES, Axis, across
from wafer_model.program.wire import word_count
from wafer_model.target import Target

# Each end of a flow waits for the other, so no transfer may take more than this share of a step.
_TRANSFERS_PER_STEP = 3


class Prices(NamedTuple):
    """One entry a candidate. While another group on these PEs runs, at least `fixed` and at most
    `kept` bytes stay in use. `extra` bytes for skip connections and spreads only add speed."""

    cycles: np.ndarray
    peak: np.ndarray
    kept: np.ndarray
    fixed: np.ndarray
    extra: np.ndarray


class _Tensor(NamedTuple):
    spec: TensorSpec
    dims: tuple[int | None, ...]
    extents: list[Count]

    @property
    def bytes(self) -> Count:
        return word_aligned(volume(self.extents), self.spec.dtype)


class Pricer:
    def __init__(
        self,
        members: Sequence[Node],
        candidates: Candidates,
        target: Target,
        levels: Mapping[str, int] | None,
    ) -> None:
        """`levels` gives each group's depth in the pipeline, or is None if steps do not overlap."""
        self.target, self.candidates, self.levels = target, candidates, levels
        self.members, self.streaming = set(members), members[0].execution.streaming
        self.length: dict[Axis, np.ndarray] = {"x": candidates.width, "y": candidates.height}
        self.parts = {
            d: candidates.parts["x"][d] * candidates.parts["y"][d] for d in candidates.dims
        }
        self._steps: dict[tuple[int, int], np.ndarray] = {}
        self.cycles: Count = 0
        self.longest_transfer: Count = 0
        self.resident: Count = 0
        self.extra: Count = 0
        self.spread_room: Count = 0
        self.instructions = 0
        # (first position, last position, bytes, whether it outlives the group's run)
        self.live: dict[Any, list[Any]] = {}
        self.rooted: dict[Node, dict[Axis, Count]] = {}
        for node in repeated_for(list(members)):
            self._repeated(node)
        for node in members:
            self._member(node)

    def _tensor(self, node: Node, access: Access, spec: TensorSpec) -> _Tensor:
        assert node.site is not None
        dims, extents = [], []
        for index, size in zip(access, spec.shape):
            dim = node.site.dims[index.loop] if index else None
            if index is None or dim not in self.parts:
                dims.append(None)
                extents.append(size)
                continue
            key = (dim, node.rule.loops[index.loop])
            if key not in self._steps:
                self._steps[key] = ceil_div(key[1], self.parts[dim])
            step = self._steps[key]
            if not index.plain:
                step = np.minimum((step - 1) * index.scale + 1 + index.halo, size)
                step = np.where(self.parts[dim] > 1, step, size)
            dims.append(dim)
            extents.append(step)
        return _Tensor(spec, tuple(dims), extents)

    def _on(self, axis: Axis, dims: Sequence[int | None]) -> Count:
        """Into how many parts these dimensions cut an axis."""
        parts = self.candidates.parts[axis]
        return volume([parts[dim] for dim in dims if dim in parts])

    def _repeated(self, node: Node) -> None:
        self.resident += word_aligned(node.spec.size, node.spec.dtype)
        if operation := node.operation or (COPY if node.is_update else None):
            shapes = [edge.spec.shape for edge in node.edges]
            self.cycles += operation.cycles(self.target, shapes, node.spec.shape)
            self.instructions += 1 + sum(len(edge.views) for edge in node.edges)

    def _member(self, node: Node) -> None:
        assert node.site is not None
        result = self._tensor(node, node.rule.result, node.spec)
        uses = zip(node.edges, node.rule.operands)
        operands = [self._tensor(node, access, edge.spec) for edge, access in uses]
        rooted: dict[Axis, Count] = dict.fromkeys(AXES, False)
        for edge, access, operand in zip(node.edges, node.rule.operands, operands):
            moved = self._operand(node, edge, access, operand)
            for axis, is_rooted in self.rooted.get(edge.root, {}).items():
                needed = (
                    is_rooted & ~moved & (node.is_update | (self._on(axis, node.site.dims) > 1))
                )
                if np.any(needed):
                    self.cycles += needed * (volume(operand.extents) + self.length[axis])
                    self.rooted[edge.root][axis] = is_rooted & ~needed
                    self.instructions += 1
                rooted[axis] = rooted[axis] | (is_rooted & ~needed & ~moved)
        if node.is_state:
            self.resident += result.bytes
        else:
            operation = node.operation or COPY
            self.cycles += operation.cycles(
                self.target, [x.extents for x in operands], result.extents
            )
            self.instructions += 1
        if node.operation:
            last = max((user.position for user in node.users), default=node.position)
            leaves = any(user not in self.members for user in node.users)
            born = node.position + 0.75 * any(self._overwrites(node, e) for e in node.edges)
            self.live[node] = [born, max(last, born), result.bytes, leaves]
        for axis in AXES:
            partial = self._on(axis, [node.site.dims[loop] for loop in node.rule.reduced]) > 1
            if np.any(partial):
                hop = 2 * self.target.ramp_cycles + 2
                self.cycles += partial * (volume(result.extents) + hop * self.length[axis])
                rooted[axis] = rooted[axis] | partial
                self.instructions += 1
        self.rooted[node] = {axis: mask for axis, mask in rooted.items() if np.any(mask)}
        others = {
            (user.site and user.site.group): user for user in node.users if user not in self.members
        }
        for user in others.values():
            self._transfer(self._send_cycles(result, user, bool(node.narrowed_for(user))))
        if any(map(node.narrowed_for, others.values())):
            self._recode(
                node,
                result,
                "narrowed",
                [node.position, self.live[node][1], result.bytes // 2 + 2, True],
            )

    def _recode(self, node: Node, tensor: _Tensor, role: object, live: list[Any]) -> None:
        """A change between float32 and 16 bits, at one end of a flow."""
        self.cycles += Narrow("fp16").cycles(self.target, [], tensor.extents)
        self.instructions += 1
        self.live[role, node] = live

    def _overwrites(self, node: Node, edge: Edge) -> bool:
        """Whether a result can take an operand's place, and so needs memory only once that dies."""
        root = edge.root
        return (
            isinstance(node.operation, Elementwise)
            and root.operation is not None
            and (edge.spec.shape, edge.spec.nbytes) == (node.spec.shape, node.spec.nbytes)
            and not edge.views
            and all(user in self.members and user.position <= node.position for user in root.users)
        )

    def _operand(self, node: Node, edge: Edge, access: Access, operand: _Tensor) -> Any:
        """Counts what it takes to have the operand here, and returns where it comes by a flow."""
        root, key = (
            edge.root,
            (edge.root, edge.views, operand.dims, tuple(i and i[1:] for i in access)),
        )
        local = root in self.members or root.repeated
        moved = self._mismatch(edge, access, operand) if local else np.True_
        if root.narrowed_for(node):
            self._recode(node, operand, key, [node.position, node.position, operand.bytes, False])
            operand = operand._replace(spec=TensorSpec(operand.spec.shape, "uint16"))
        if key in self.live and not self.streaming:
            self.live[key][1] = node.position
        elif root.is_constant:
            self.live[key] = [0, 0, 0, False]
            self.resident += 0 if root.repeated and not any(operand.dims) else operand.bytes
        elif local:
            self.instructions += max(len(edge.views), int(np.any(moved)))
            copies = np.where(moved, 1, min(len(edge.views), 2))
            self.live[key] = [node.position, node.position, operand.bytes * copies, False]
            self.cycles += ~moved * len(edge.views) * COPY.cycles(self.target, [], operand.extents)
            if np.any(moved):
                lanes = (
                    1
                    if root.repeated
                    else self._lanes(self._tensor(root, root.rule.result, root.spec))
                )
                cycles = self._recv_cycles(root, operand, lanes)
                self.cycles += moved * cycles
        else:
            self.live[key] = [node.position, node.position, operand.bytes, True]
            streams = root.streams_to(node)
            self._transfer(
                self._stream_cycles(operand) if streams else self._recv_cycles(root, operand, None)
            )
            if self.levels and root.site and node.site:
                self.extra += operand.bytes * (
                    self.levels[node.site.group] - self.levels[root.site.group] - 1
                )
        return moved

    def _mismatch(self, edge: Edge, access: Access, operand: _Tensor) -> Any:
        root = edge.root
        theirs = self._tensor(root, root.rule.result, root.spec).dims if root.site else ()
        matched = {
            dim
            for dim, (source, kept), index in zip(operand.dims, edge.dims(), access)
            if kept
            and index
            and index.plain
            and theirs
            and source is not None
            and theirs[source] == dim
        }
        moved = np.False_
        for dim in {*theirs, *operand.dims} - matched - {None}:
            moved = moved | (self.parts[dim] > 1)  # pyright: ignore[reportArgumentType]
        return moved

    def _lanes(self, tensor: _Tensor) -> Count:
        def filled(axis: Axis) -> Count:
            cuts = zip(tensor.dims, tensor.spec.shape)
            return volume(
                [np.minimum(self._on(axis, [dim]), size) for dim, size in cuts if dim is not None]
            )

        return np.maximum(np.maximum(filled("x"), filled("y")), 1)

    def _latency(self) -> Count:
        return self.target.issue_cycles + (self.length["x"] + self.length["y"]) // 2

    def _send_cycles(self, tensor: _Tensor, user: Node, narrowed: bool) -> Count:
        lanes, pace = self._lanes(tensor), 1
        if user.is_output:
            lanes, pace = (
                np.minimum(lanes, len(self.target.channel_rows)),
                self.target.io_cycles_per_word,
            )
        markers = self._on("x", tensor.dims) * self._on("y", tensor.dims)
        words = word_count(tensor.spec.size, "uint16" if narrowed else tensor.spec.dtype)
        return ceil_div(words * pace + markers, lanes) + self._latency()

    def _stream_cycles(self, tensor: _Tensor) -> Count:
        """A sparse stream has no spread: each channel serves the columns that need its words."""
        lanes = np.minimum(self._on("x", tensor.dims), len(self.target.channel_rows))
        words = word_count(tensor.spec.size, tensor.spec.dtype) * self.target.io_cycles_per_word
        return ceil_div(words, lanes) + self._latency()

    def _recv_cycles(self, root: Node, tensor: _Tensor, most_lanes: Count | None) -> Count:
        words = word_count(root.spec.size, tensor.spec.dtype)
        if root.is_input:
            words, most_lanes = (
                words * self.target.io_cycles_per_word,
                len(self.target.channel_rows),
            )
        cycles = words
        for axis in AXES:
            # The lanes cross `axis`; then each line along it shares out what it needs.
            lanes = (
                self.length[axis]
                if most_lanes is None
                else np.minimum(self.length[axis], most_lanes)
            )
            cuts = zip(tensor.dims, tensor.extents, tensor.spec.shape)
            line = volume([np.where(self._on(across(axis), [d]) > 1, e, n) for d, e, n in cuts])
            line = word_count(line, tensor.spec.dtype)
            cycles = np.minimum(cycles, ceil_div(words, lanes) + line + 3 * self.length[axis])
        self.spread_room = np.maximum(self.spread_room, tensor.bytes)
        return cycles + self._latency()

    def _transfer(self, cycles: Count) -> None:
        self.cycles += cycles
        self.longest_transfer = np.maximum(self.longest_transfer, cycles)
        self.instructions += 1

    def prices(self) -> Prices:
        overlap = self.levels is not None
        lasting: Count = 0
        changes: dict[float, Count] = {}
        for key, (first, last, size, leaves) in self.live.items():
            made_here = isinstance(key, Node) or key[0] == "narrowed"
            if leaves and (overlap or (self.streaming and made_here)):
                # A stage receives before all its work, and sends after it.
                first, last = (first, math.inf) if made_here else (-1, last)
                lasting = lasting + size
            changes[first] = changes.get(first, 0) + size
            end = last + 0.5 if last % 1 == 0 else last + 0.125
            changes[end] = changes.get(end, 0) - size
        held: Count = 0
        most: Count = 0
        for moment in sorted(changes):
            held = held + changes[moment]
            most = np.maximum(most, held)
        code = 0 if self.streaming else self.instructions * self.target.instruction_bytes
        fixed = self.resident + code
        cycles = np.maximum(self.cycles, overlap * _TRANSFERS_PER_STEP * self.longest_transfer)
        extra = self.extra + np.minimum(self.spread_room, self.target.sram_bytes // 4)
        columns = (
            cycles,
            fixed + most,
            fixed + (lasting if overlap or self.streaming else most),
            fixed,
            extra,
        )
        return Prices(*(np.broadcast_to(column, self.candidates.cell.shape) for column in columns))
