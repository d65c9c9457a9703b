"""The artifact: a folder that holds all that the wafer needs. See docs/internals/artifact.md."""

import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import safetensors

from wafer_model.artifact import format_1
from wafer_model.artifact.contents import Artifact, Interface
from wafer_model.artifact.npz import read_npz
from wafer_model.artifact.weights_file import map_weights, write_weights
from wafer_model.errors import Error
from wafer_model.files import replacing_files, write_atomically
from wafer_model.limits import (
    MOST_ARTIFACT_TEXT_BYTES,
    MOST_IR_ELEMENTS,
    shape_excess,
    too_large,
)
from wafer_model.loader.network import Route
from wafer_model.loader.phase import Phase
from wafer_model.program.index_maps import IndexMap, Lanes, Source
from wafer_model.program.kernel import Kernel
from wafer_model.records import from_plain, to_plain
from wafer_model.target import Target

FORMAT, VERSION = "waferc-artifact", 2
MANIFEST, PROGRAMS, ROUTES = "manifest.json", "programs.json", "routes.npz"
MAPS, WEIGHTS = "index_maps.npz", "weights.safetensors"
REPORT, REPORT_TEXT = "compile_report.json", "compile_report.txt"
FILES = (PROGRAMS, ROUTES, MAPS, WEIGHTS, REPORT, REPORT_TEXT)
_STORE = "store/"
_REMEDY = "Compile the model again"


@dataclass(frozen=True)
class _MapRecord:
    kernel: int
    instruction: int
    source: Source


@dataclass(frozen=True)
class _PhaseRecord:
    kernels: tuple[Kernel, ...]
    index_maps: tuple[_MapRecord, ...]
    untabled: bool = False
    weightless: bool = False


def _json(value: Any, indent: int | None = 1) -> bytes:
    return json.dumps(value, indent=indent).encode() + b"\n"


def _npz(arrays: dict[str, Any]) -> bytes:
    packed = io.BytesIO()
    np.savez_compressed(packed, **arrays)
    return packed.getvalue()


def _tiles_name(number: int, kernel: Kernel, buffer: str) -> str:
    return f"{number}/{kernel.name}/{buffer}"


def _write_files(artifact: Artifact, folder: Path) -> None:
    records, routes, maps, weights = [], [np.zeros((0, 1 + len(Route._fields)), np.int32)], {}, {}
    for number, phase in enumerate(artifact.phases):
        headers = tuple(_MapRecord(*key, found.source) for key, found in phase.maps.items())
        record = _PhaseRecord(phase.kernels, headers, phase.untabled, phase.weightless)
        records.append(to_plain(record))
        routes.append(np.insert(phase.routes.astype(np.int32), 0, number, axis=1))
        for (k, index), found in phase.maps.items():
            maps |= {f"{number}/{k}/{index}/{part}": x for part, x in found.lanes._asdict().items()}
        for (k, name), tiles in phase.tiles.items():
            weights[_tiles_name(number, phase.kernels[k], name)] = tiles
    (folder / PROGRAMS).write_bytes(_json({"phases": records}, None))
    (folder / ROUTES).write_bytes(_npz({"routes": np.concatenate(routes)}))
    (folder / MAPS).write_bytes(_npz(maps))
    weights |= {_STORE + name: x for name, x in artifact.stored.items()}
    write_weights(folder / WEIGHTS, weights)
    (folder / REPORT).write_bytes(_json(artifact.report))
    (folder / REPORT_TEXT).write_bytes(artifact.report_text.encode())
    manifest = {"format": FORMAT, "version": VERSION, "target": artifact.target.model_dump()}
    manifest |= {"interface": to_plain(artifact.interface), "checksums": _checksums(folder)}
    (folder / MANIFEST).write_bytes(_json(_signed(manifest)))


def _checksums(folder: Path) -> dict[str, str]:
    sums = {}
    for name in FILES:
        with open(folder / name, "rb") as file:
            sums[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return sums


def _signed(manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest with a checksum of its own contents."""
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return rest | {
        "checksum": hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()
    }


def check_replaceable(folder: Path) -> None:
    """Saving may replace an earlier artifact, and no other file."""
    if folder.exists() and not folder.is_dir():
        raise Error(f"{folder} is a file. Name a folder for the artifact.")
    clashes = [name for name in (MANIFEST, *FILES) if (folder / name).exists()]
    if clashes and not (folder / PROGRAMS).exists() and not (folder / ROUTES).exists():
        raise Error(f"{folder} holds a {clashes[0]} that is no artifact's. Name another folder.")


def save(artifact: Artifact, folder: str | Path) -> None:
    """A failure leaves an earlier artifact whole."""
    folder = Path(folder)
    with replacing_files(folder, (*FILES, MANIFEST)) as new:
        check_replaceable(folder)
        _write_files(artifact, new)


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise Error(f"{folder} is not an artifact: {cause}. Name a folder from `waferc compile`.")
    for text in (folder / name for name in (MANIFEST, PROGRAMS, REPORT, REPORT_TEXT)):
        if text.is_file() and text.stat().st_size > MOST_ARTIFACT_TEXT_BYTES:
            raise too_large(text, MOST_ARTIFACT_TEXT_BYTES, "an artifact's text")
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Error(f"{path} is damaged ({error}). {_REMEDY}.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Error(f"{path} is not the manifest of a waferc artifact. {_REMEDY}.")
    if type(version := manifest.get("version")) is not int or version < 1:
        raise Error(f"{path} is damaged (its version is {version!r}). {_REMEDY}.")
    if version > VERSION:
        raise Error(
            f"{path} has format version {version}, and this waferc reads up to {VERSION}. "
            "Upgrade waferc, or compile the model again."
        )
    return manifest


def _present_checksums(folder: Path) -> dict[str, str]:
    try:
        return _checksums(folder)
    except OSError as error:
        raise Error(f"{error.filename}: {error.strerror}. {_REMEDY}.") from None


def seal(folder: str | Path) -> None:
    """Renews the checksums of an artifact that was edited by hand."""
    folder = Path(folder)
    manifest = _read_manifest(folder) | {"checksums": _present_checksums(folder)}
    write_atomically(folder / MANIFEST, _json(_signed(manifest)))


def _checked_manifest(folder: Path) -> dict[str, Any]:
    manifest = _read_manifest(folder)
    whole = manifest == _signed(manifest) and isinstance(manifest.get("checksums"), dict)
    changed = [] if whole else [MANIFEST]
    sums = {} if changed else _present_checksums(folder)
    changed += [name for name, value in sums.items() if manifest["checksums"].get(name) != value]
    if changed:
        raise Error(
            f"{folder / changed[0]} does not match its checksum. {_REMEDY}; "
            "or, if you edited it on purpose, call waferc.seal on the folder."
        )
    return manifest


def _integers(arrays: dict[str, np.ndarray], name: str) -> np.ndarray:
    if (array := arrays[name]).dtype == np.int32:
        return array
    if array.dtype.kind not in "iu" or (array.astype(np.int32) != array).any():
        raise ValueError(f"`{name}` needs integers that fit in 32 bits")
    return array.astype(np.int32)


def _read_phases(folder: Path, version: int, reading: list[str]) -> tuple[Phase, ...]:
    reading.append(ROUTES)
    routes = _integers(read_npz(folder / ROUTES), "routes")
    routes = format_1.routes(routes) if version == 1 else routes
    if routes.ndim != 2 or routes.shape[1] != 1 + len(Route._fields):
        raise ValueError(f"`routes` needs integer rows of phase, {', '.join(Route._fields)}")
    reading.append(WEIGHTS)
    with safetensors.safe_open(folder / WEIGHTS, "np") as file:
        names = [name for name in file.keys() if not name.startswith(_STORE)]  # noqa: SIM118
        weights = {name: file.get_tensor(name) for name in names}
    reading.append(PROGRAMS)
    plain = json.loads((folder / PROGRAMS).read_bytes())["phases"]
    plain = format_1.phases(plain) if version == 1 else plain
    records = [from_plain(_PhaseRecord, entry) for entry in plain]
    for kernel in (kernel for record in records for kernel in record.kernels):
        for buffer in kernel.buffers:
            if excess := shape_excess(buffer.shape, MOST_IR_ELEMENTS):
                raise ValueError(f"kernel {kernel.name!r}, buffer {buffer.name!r}: {excess}")
    reading.append(MAPS)
    phases, stored = [], read_npz(folder / MAPS)
    for number, record in enumerate(records):
        maps = {}
        for header in record.index_maps:
            prefix = f"{number}/{header.kernel}/{header.instruction}"
            lanes = Lanes(*(_integers(stored, f"{prefix}/{part}") for part in Lanes._fields))
            maps[header.kernel, header.instruction] = IndexMap(header.source, lanes)
        tiles = {
            (k, buffer.name): weights[name]
            for k, kernel in enumerate(record.kernels)
            for buffer in kernel.buffers
            if (name := _tiles_name(number, kernel, buffer.name)) in weights
        }
        own = routes[routes[:, 0] == number, 1:]
        phases.append(Phase(record.kernels, own, maps, tiles, record.untabled, record.weightless))
    if ((routes[:, 0] < 0) | (routes[:, 0] >= len(phases))).any():
        reading.append(ROUTES)
        raise ValueError("a route belongs to a phase that does not exist")
    return tuple(phases)


def load(folder: str | Path) -> Artifact:
    folder = Path(folder)
    manifest = _checked_manifest(folder)
    reading = [MANIFEST]
    try:
        manifest = format_1.manifest(manifest) if manifest["version"] == 1 else manifest
        target = Target(**manifest["target"])
        interface = from_plain(Interface, manifest["interface"])
        phases = _read_phases(folder, manifest["version"], reading)
        reading.append(WEIGHTS)
        stored = map_weights(folder / WEIGHTS, _STORE)
        reading.append(REPORT)
        report = dict(json.loads((folder / REPORT).read_bytes()))
        text = (folder / REPORT_TEXT).read_text("utf-8")
        return Artifact(target, interface, phases, report, text, stored)
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
        cause = f"{detail['loc'][0]}: {detail['msg'].lower()}"
    except MemoryError:
        path = folder / reading[-1]
        raise Error(f"{path} needs more memory than is free. Use a larger host.") from None
    except KeyError as error:
        cause = f"it lacks {error}"
    except (
        *(Error, ValueError, TypeError, OSError, RecursionError),
        safetensors.SafetensorError,
    ) as error:
        cause = str(error)
    raise Error(f"{folder / reading[-1]} is damaged ({cause}). {_REMEDY}.")
