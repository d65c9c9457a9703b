"""Turns an internal error into a file that replays it. A healthy compile pays nothing for that."""

import shlex
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from passes.manager.stages import Runner, Stage
from passes.pipeline import installed_plugins
from wafer_model.errors import Error
from waferc.compiler.job import Job, Source
from waferc.compiler.snapshot import IR, Snapshot, write_snapshot


def summary(error: BaseException) -> str:
    """An exception in one line, with the place that raised it."""
    text = f"{type(error).__name__}: {error}".partition("\n")[0][:300].removesuffix(": ")
    frames = traceback.extract_tb(error.__traceback__)
    return f"{text} ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else text


def _stage_of(error: BaseException) -> Stage | None:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((f.f_locals["stage"] for f in frames if f.f_code is Runner.stage.__code__), None)


def _save(job: Job, source: Source, error: Exception) -> str:
    """Says what was saved. The model is imported again, for the compile has changed its copy."""
    failure = "".join(traceback.format_exception(error))
    try:
        folder = Path(tempfile.mkdtemp(prefix="waferc-crash-"))
        (folder / "traceback.txt").write_text(failure, "utf-8", "backslashreplace")
    except OSError as unwritable:
        return f"No reproducer could be written ({unwritable.strerror}).\n{failure}"
    try:
        path = folder / "reproducer.zip"
        write_snapshot(Snapshot(job, {IR: source()}, failure=failure), path)
    except Exception:
        return (
            f"Its traceback is in {folder / 'traceback.txt'}. The model could not be saved, so "
            "run the same compile to replay it."
        )
    quoted = shlex.quote(str(path))
    return (
        f"{path} holds the model, its weights, the settings and the traceback.\n"
        f"  Replay it:  waferc resume {quoted} -o out\n"
        f"  Shrink it:  waferc reduce {quoted} -o reduced"
    )


@contextmanager
def leaving_reproducer(job: Job, source: Source) -> Iterator[None]:
    """The exception stays what it is. It gains a note, which is also its `waferc_report`."""
    try:
        yield
    except (Error, MemoryError, BrokenPipeError):
        raise
    except Exception as error:
        stage = _stage_of(error)
        owners = (p.package for p in installed_plugins() if stage and p.step is stage.step)
        report = (
            f"internal error{f' in {stage}' if stage else ''}: {summary(error)}\n"
            f"This is a bug in {next(owners, 'waferc')}. {_save(job, source, error)}"
        )
        error.add_note(report)
        vars(error)["waferc_report"] = report
        raise
