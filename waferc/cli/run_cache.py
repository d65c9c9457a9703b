"""Keeps what `waferc run` has proved and compiled, so that an artifact's next run starts sooner.

The cache holds proofs and machine code, so it is the user's own and never a part of the artifact.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path

import jax

from wafer_model.artifact import folder as artifact
from wafer_model.errors import Error
from wafer_model.files import write_atomically
from wafer_model.loader.phase import Schedule
from wafer_model.records import from_plain, to_plain
from wafer_model.sources import source_digest
from waferc.program import Program, load

_LEAST_SECONDS = 0.3


def _cache() -> Path | None:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if jax.config.values["jax_enable_compilation_cache"] and os.path.isabs(home):
        with contextlib.suppress(OSError):
            (folder := Path(home, "waferc")).mkdir(0o700, parents=True, exist_ok=True)
            return folder
    return None


def _key(folder: Path) -> str | None:
    """The manifest has every other file's checksum, which each reading of the artifact checks."""
    with contextlib.suppress(OSError), open(folder / artifact.MANIFEST, "rb") as manifest:
        digest = hashlib.file_digest(manifest, "sha256")
        digest.update(source_digest("wafer_model").encode())
        return digest.hexdigest()
    return None


def load_with_cache(folder: Path) -> Program:
    if not (cache := _cache()) or not (key := _key(folder)):
        return load(folder)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
    entry = cache / "schedules" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, Error):
        proved = from_plain(tuple[Schedule, ...], json.loads(entry.read_bytes()))
        program = Program(artifact.load(folder), proved=proved)
        # The folder may have been replaced while it was read.
        if _key(folder) == key:
            return program
    program = load(folder)
    schedules = [program.schedule(number) for number in range(len(program.phases))]
    if _key(folder) == key:
        with contextlib.suppress(Error):
            write_atomically(entry, json.dumps(to_plain(schedules)).encode())
    return program
