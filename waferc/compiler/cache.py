"""The compile cache: one artifact for each structure, given new weights and scalars on each use."""

import dataclasses
import fcntl
import hashlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from codegen.emit import with_weights
from dialects import nn
from dialects.fabric import target_of
from dialects.kernel import execution_of
from passes.lowering.lower import CONSTANT_PREFIX
from passes.partition.plan import Partition
from passes.pipeline import installed_plugins
from wafer_model.artifact import folder as artifact
from wafer_model.artifact.contents import Interface
from wafer_model.errors import Error
from wafer_model.sources import source_digest
from waferc.program import Program

_log = logging.getLogger("waferc")
_COMPILER = "wafer_model", "dialects", "passes", "codegen", "waferc.compiler"


def structure_key(modules: Sequence[ModuleOp], settings: object) -> str:
    """Covers everything but the values of constants and of the initial state."""
    plugins = [plugin.digest() for plugin in installed_plugins()]
    digest = hashlib.sha256(repr((source_digest(*_COMPILER), plugins, settings)).encode())
    for module in modules:
        digest.update(repr((target_of(module), execution_of(module))).encode())
        numbers: dict[object, int] = {
            value: n for n, value in enumerate(x for op in module.ops for x in op.results)
        }
        for op in module.ops:
            if isinstance(op, nn.NnOp):
                operands = [numbers[operand] for operand in op.operands]
                types = [nn.spec_of(result) for result in op.results]
                digest.update(repr((op.name, op.record, op.source, operands, types)).encode())
    return digest.hexdigest()[:24]


def _weights(module: ModuleOp) -> dict[str, nn.Weight]:
    return {
        (CONSTANT_PREFIX if isinstance(op, nn.ConstantOp) else "") + op.record.name: op.weight
        for op in module.ops
        if isinstance(op, nn.DataOp)
    }


def _reuse(folder: Path, partition: Partition, interface: Interface) -> Program:
    kept = artifact.load(folder)
    phases = tuple(map(with_weights, kept.phases, map(_weights, partition.modules)))
    program = Program(
        dataclasses.replace(kept, interface=interface, phases=phases, stored=partition.stored)
    )
    program.cached = program.weights_changed = True
    if program.has_weights and not kept.has_weights:
        program.save(folder)
    return program


def _keeps_weights(program: Program, partition: Partition) -> bool:
    """Reuse loads the partition's weights, which is wrong if a plugin has changed them since."""
    for loaded, module in zip(program.phases, partition.modules):
        planned = with_weights(loaded.phase, _weights(module)).tiles
        for key, tiles in loaded.phase.tiles.items():
            if key not in planned or planned[key].tobytes() != tiles.tobytes():
                return False
    return program.has_weights


def fetch(
    root: Path,
    partition: Partition,
    interface: Interface,
    settings: object,
    build: Callable[[], Program],
) -> Program:
    """Jobs that want the same entry take turns, so only the first of them builds it."""
    # An entry serves the same model with or without its weights.
    stored = {name: weight.spec for name, weight in partition.weights.items()}
    structure = dataclasses.replace(interface, absent=()), stored, settings
    folder = root / f"cs_{structure_key(partition.modules, structure)}"
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = open(root / f".{folder.name}.lock", "a")  # noqa: SIM115
    except OSError as error:
        raise Error(
            f"{root}: cannot keep compiles here ({error.strerror}). Choose another folder."
        ) from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.exists():
            try:
                return _reuse(folder, partition, interface)
            except Error as error:
                _log.warning("Compiling again, for the cached artifact is unusable: %s", error)
        program = build()
        if not installed_plugins() or _keeps_weights(program, partition):
            program.save(folder)
        return program
