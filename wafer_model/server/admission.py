"""Checks a client's artifact. Each size is bounded before anything is allocated by it."""

import io
import math
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from wafer_model.artifact import folder as artifact
from wafer_model.artifact.contents import Artifact
from wafer_model.artifact.format_1 import LATER_CONSTANTS
from wafer_model.errors import Error
from wafer_model.isa import TensorSpec, spec_of_array
from wafer_model.loader.phase import Phase
from wafer_model.program.instructions import Recv
from wafer_model.program.kernel import WORD_BYTES
from wafer_model.runtime.machine import Machine
from wafer_model.runtime.store import WAFER
from wafer_model.target import Target

FILE_NAMES = (artifact.MANIFEST, *artifact.FILES)
# Generous rates for what loading builds: objects from JSON, and tables for each PE and router.
_BYTES_PER_JSON_BYTE, _BYTES_PER_PE_INSTRUCTION, _BYTES_PER_ROUTER_COLOR = 32, 16, 128


def _shown(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else str(value)


def check_fabric(compiled_for: Target, phases: Iterable[Phase], system: Target) -> None:
    ignored = {"name", *(LATER_CONSTANTS if any(phase.untabled for phase in phases) else ())}
    ours, theirs = (target.model_dump(exclude=ignored) for target in (system, compiled_for))
    differences = [
        f"{key} is {_shown(theirs[key])} in the artifact and {_shown(value)} here"
        for key, value in ours.items()
        if theirs[key] != value
    ]
    if differences:
        raise Error(
            f"the artifact was compiled for another fabric ({compiled_for.name}, not "
            f"{system.name}): {'; '.join(differences)}. Compile again with this system as --cs_ip."
        )


def admit(files: Mapping[str, np.ndarray], target: Target, room: int) -> tuple[Machine, int]:
    """The loaded artifact, and the bytes of `room` that it takes."""
    if sorted(files) != sorted(FILE_NAMES):
        raise Error(f"an artifact is the files {', '.join(FILE_NAMES)}. Send those and no others.")
    contents = {name: array.tobytes() for name, array in files.items()}
    _check_room(sum(_unpacked_bytes(name, data) for name, data in contents.items()), room)
    compiled = _read(contents)
    check_fabric(compiled.target, compiled.phases, target)
    if steps := compiled.interface.host_steps:
        raise Error(
            f"the artifact has {len(steps)} host op(s), first {steps[0].layer!r}, and a system "
            "runs only what is placed on its wafer. Compile without --allow-host, or run it "
            "without --cs_ip."
        )
    needed = 0
    try:
        for size in _loaded_bytes(compiled):
            _check_room(needed := needed + size, room)
    except KeyError as error:
        raise Error(f"the artifact uses {error}, which nothing provides. Compile again.") from None
    machine = Machine(compiled)
    machine.verify()
    return machine, needed


def _check_room(needed: int, room: int) -> None:
    if needed > room:
        raise Error(
            f"the artifact needs at least {needed:,} bytes of the server's memory, and the job "
            f"has {room:,} left. Use a smaller model or batch, or have --max-job-mib raised."
        )


def _read(contents: Mapping[str, bytes]) -> Artifact:
    with tempfile.TemporaryDirectory(prefix="waferc-serve-") as folder:
        for name in FILE_NAMES:
            Path(folder, name).write_bytes(contents[name])
        try:
            return artifact.load(folder)
        except Error as error:
            told = str(error).replace(folder + os.sep, "the artifact's ")
            raise Error(told) from None


def _unpacked_bytes(name: str, contents: bytes) -> int:
    if not name.endswith(".npz"):
        return len(contents) * (_BYTES_PER_JSON_BYTE if name.endswith(".json") else 1)
    try:
        # NumPy tells an archive from a lone array by its first bytes, and zipfile by its last.
        if not contents.startswith(b"PK"):
            raise ValueError("it is no archive")
        with zipfile.ZipFile(io.BytesIO(contents)) as archive:
            return sum(_member_bytes(archive, member) for member in archive.infolist())
    except (ValueError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"the artifact's {name} is damaged ({error}). Compile again.") from None


def _member_bytes(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("its compression is not NumPy's")
    with archive.open(member) as file:
        if np.lib.format.read_magic(file) != (1, 0):
            raise ValueError("an array is not in version 1 of NumPy's format")
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    return max(member.file_size, _elements(shape) * max(dtype.itemsize, WORD_BYTES))


def _elements(shape: tuple[int, ...]) -> int:
    # An empty or negative side must not hide the others, for tables are built along each.
    return math.prod(max(abs(side), 1) for side in shape)


def _store_bytes(compiled: Artifact) -> Iterator[int]:
    """The store's tensors, and all that its programs compute. No SRAM limits those."""
    yield from (array.nbytes for array in compiled.stored.values())
    specs = {port.name: TensorSpec(port.shape, port.dtype) for port in compiled.interface.inputs}
    specs |= {name: spec_of_array(array) for name, array in compiled.stored.items()}
    received = (buffer for phase in compiled.phases for _, buffer in phase.host_buffers(Recv))
    plan = compiled.interface.store
    specs |= {buffer.source: buffer.source_spec for buffer in received}
    specs[WAFER] = TensorSpec((), "int32")
    for program, joins in ((plan.before, ()), (plan.collect, ()), (plan.after, plan.joins)):
        for part, stack in joins:
            shape = (compiled.interface.wafers, *specs[part].shape)
            specs[stack] = TensorSpec(shape, specs[part].dtype)
            yield _elements(shape) * WORD_BYTES
        known = specs.copy()
        for step in program.steps:
            known[step.output] = step.operation.infer(*(known[name] for name in step.inputs))
            yield _elements(known[step.output].shape) * WORD_BYTES
        specs |= {name: known[name] for name in program.results}


def _loaded_bytes(compiled: Artifact) -> Iterator[int]:
    """Every tensor and table, as if all were in memory at once."""
    compiled.require_weights()
    yield from _store_bytes(compiled)
    for phase in compiled.phases:
        sides = np.abs(phase.routes[:, 2:4].astype(np.float64))
        yield int(sides.prod(axis=1).sum()) * _BYTES_PER_ROUTER_COLOR
        for k, kernel in enumerate(phase.kernels):
            yield kernel.width * kernel.height * len(kernel.program) * _BYTES_PER_PE_INSTRUCTION
            yield from (_elements(buffer.shape) * WORD_BYTES for buffer in kernel.buffers)
            for index, step in enumerate(kernel.program):
                if not (isinstance(step, Recv) and (found := phase.maps.get((k, index)))):
                    continue
                buffer = kernel.by_name.get(step.buffer)
                spec = TensorSpec(found.source.shape, buffer.dtype if buffer else "float32")
                largest = max(_elements(spec.shape), _elements(found.source.grid))
                for view in step.views:
                    spec = view.infer(spec)
                    largest = max(largest, _elements(spec.shape))
                yield largest * WORD_BYTES
