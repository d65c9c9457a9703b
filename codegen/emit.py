"""Turns the final IR of a phase into what the wafer loads."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from dialects.fabric import RoutesOp, target_of
from dialects.nn import Weight
from dialects.pe import read_kernels, write_kernels
from wafer_model.artifact.contents import Interface, Port
from wafer_model.loader.checks.delivery import check_index_map, picking_of
from wafer_model.loader.checks.space import check_rectangles
from wafer_model.loader.network import Network, Route
from wafer_model.loader.phase import LoadedPhase, Phase, derive_index_maps
from wafer_model.loader.wiring import connect
from wafer_model.program.instructions import Recv, Send
from wafer_model.program.tiles import to_tiles


def with_weights(phase: Phase, weights: Mapping[str, Weight]) -> Phase:
    """Gives each resident buffer its source's tiles; or none at all, if a weight has no values."""
    if not all(weight.has_values for weight in weights.values()):
        return replace(phase, tiles={}, weightless=True)
    tiles = {
        key: to_tiles(weights[buffer.source].values(), buffer.layout)
        for key, buffer in phase.buffers("constant", "state")
        if buffer.source in weights
    }
    return replace(phase, tiles=tiles, weightless=False)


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
    transfers = connect(network, kernels)
    phase = with_weights(Phase(kernels, routes, derive_index_maps(kernels, transfers), {}), weights)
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
