"""Turns the final IR of a phase into what the wafer loads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from dialects.fabric import RoutesOp, target_of
from dialects.pe import read_kernels, write_kernels
from wafer_model.artifact.folder import Interface, Port
from wafer_model.loader.checks.delivery import check_index_map, picking_of
from wafer_model.loader.checks.space import check_rectangles
from wafer_model.loader.network import Network, Route
from wafer_model.loader.phase import BufferKey, LoadedPhase, Phase, derive_index_maps
from wafer_model.loader.wiring import connect
from wafer_model.program.instructions import Recv, Send
from wafer_model.program.kernel import Kernel
from wafer_model.program.tiles import to_tiles


def resident_tiles(
    kernels: Sequence[Kernel], values: Mapping[str, np.ndarray]
) -> dict[BufferKey, np.ndarray]:
    """The tiles of each resident buffer whose source has a value here."""
    return {
        (k, buffer.name): to_tiles(values[buffer.source], buffer.layout)
        for k, kernel in enumerate(kernels)
        for buffer in kernel.buffers
        if buffer.resident and buffer.source in values
    }


def _routes(module: ModuleOp) -> np.ndarray:
    rows = [row for op in module.ops if isinstance(op, RoutesOp) for row in op.record.rows]
    return np.array(rows, np.int32).reshape(-1, len(Route._fields))


def emit_phase(module: ModuleOp) -> LoadedPhase:
    """The phase is loaded as an engine would load it, so nothing illegal is ever emitted."""
    target = target_of(module)
    found, weights = read_kernels(module)
    kernels = tuple(found)
    check_rectangles(kernels, target)
    routes = _routes(module)
    network = Network(routes, target)
    tiles = resident_tiles(kernels, {name: weight.values() for name, weight in weights.items()})
    transfers = connect(network, kernels)
    phase = Phase(kernels, routes, derive_index_maps(kernels, transfers), tiles)
    return LoadedPhase(phase, target, (network, transfers))


def fill_in_tables(module: ModuleOp) -> None:
    """Gives each receive of routed IR the memory for the index table that its senders call for."""
    kernels, weights = read_kernels(module)
    check_rectangles(kernels, target := target_of(module))
    maps = derive_index_maps(tuple(kernels), connect(Network(_routes(module), target), kernels))
    programs = [list(kernel.program) for kernel in kernels]
    for (k, index), found in maps.items():
        check_index_map(kernels[k], index, found)
        recv = programs[k][index]
        assert isinstance(recv, Recv)
        programs[k][index] = replace(
            recv, table_bytes=picking_of(kernels[k], recv, found.source).table_bytes
        )
    write_kernels(
        module, (k.with_contents(k.buffers, p) for k, p in zip(kernels, programs)), weights
    )


def interface_of(phase: Phase) -> Interface:
    """The inputs and outputs of a hand-written phase: the buffers of its host ports."""
    inputs, outputs = (
        tuple(dict.fromkeys(Port(b.source, b.shape, b.dtype) for _, b in phase.host_buffers(kind)))
        for kind in (Send, Recv)
    )
    return Interface(inputs, outputs, tuple(port.name for port in outputs))
