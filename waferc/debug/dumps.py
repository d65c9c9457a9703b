"""Shows the IR around each stage, whole or as a diff."""

import difflib
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TextIO

from xdsl.dialects.builtin import ModuleOp

from codegen.fingerprint import as_comment, fingerprint
from dialects.text import module_text
from passes.manager.stages import Instrument, Stage, T
from passes.partition.plan import Partition
from wafer_model.errors import Error
from waferc.debug.selection import Selection, stage_names
from waferc.program import Program


def modules_after(stage: Stage, result: object) -> list[ModuleOp]:
    """The IR that a stage leaves: one module, one for each phase of a plan, or none."""
    if isinstance(result, Partition):
        return result.modules
    module = stage.module if stage.step else result
    return [module] if isinstance(module, ModuleOp) else []


def _text(module: ModuleOp | None) -> str:
    """A value keeps the name that it is first shown under, so a diff has only real changes."""
    if module is None:
        return ""
    values = [value for op in module.walk() for value in op.results]
    named = (re.fullmatch(r"v(\d+)", value.name_hint or "") for value in values)
    numbers = itertools.count(max((int(match[1]) + 1 for match in named if match), default=0))
    for value in values:
        value.name_hint = value.name_hint or f"v{next(numbers)}"
    return module_text(module)


def _diff(before: str, after: str, stage: Stage) -> str:
    lines = before.splitlines(True), after.splitlines(True)
    return "".join(difflib.unified_diff(*lines, f"before {stage}", f"after {stage}", n=2))


class PrintIR(Instrument):
    """Prints to `file`, by default standard error. With `diff`, `after` shows only the changes."""

    def __init__(
        self,
        before: str | Iterable[str] = (),
        after: str | Iterable[str] = (),
        diff: bool = False,
        file: TextIO | None = None,
    ) -> None:
        self._before, self._after = Selection(before), Selection(after)
        self._diff, self._file = diff, file

    def _show(self, text: str) -> None:
        print(text, end="", file=self._file or sys.stderr, flush=True)

    def around(self, stage: Stage, proceed: Callable[[], T]) -> T:
        if stage in self._before and stage.module and stage.name in stage_names():
            self._show(f"// before {stage}\n{_text(stage.module)}")
        before = _text(stage.module) if self._diff and stage in self._after else ""
        result = proceed()
        for text in map(_text, modules_after(stage, result) if stage in self._after else ()):
            if self._diff:
                self._show(_diff(before, text, stage) or f"// {stage} changed nothing\n")
            else:
                self._show(f"// after {stage}\n{text}")
        return result


class DumpIR(Instrument):
    """Writes `NNN-stage.mlir` after each stage, and with `diff` an `NNN-stage.diff` of each change.

    The files of an earlier dump in the folder are removed. The last file of a finished build ends
    in a comment that names it.
    """

    def __init__(self, folder: str | os.PathLike[str], diff: bool = False) -> None:
        self._folder, self._diff = Path(folder), diff
        self._count, self._digits = 0, 3

    def around(self, stage: Stage, proceed: Callable[[], T]) -> T:
        before = _text(stage.module) if self._diff and stage.name in stage_names() else ""
        result = proceed()
        try:
            for text in map(_text, modules_after(stage, result)):
                stem = f"{self._next_number()}-{stage.name}"
                heading = "" if str(stage) == stage.label else f"// after {stage}\n"
                (self._folder / f"{stem}.mlir").write_text(heading + text, "utf-8")
                if before and (changes := _diff(before, text, stage)):
                    (self._folder / f"{stem}.diff").write_text(changes, "utf-8")
            if isinstance(result, Program) and self._count:
                last = max(path for path in self._dumped() if path.suffix == ".mlir")
                with last.open("a", encoding="utf-8") as file:
                    file.write(as_comment(fingerprint(result.phases)))
        except OSError as error:
            raise Error(
                f"{self._folder}: cannot write the IR ({error.strerror}). Choose another folder."
            ) from None
        return result

    def _dumped(self) -> list[Path]:
        pattern = rf"\d{{3,}}-({'|'.join(map(re.escape, stage_names()))})\.(mlir|diff)"
        return [path for path in self._folder.iterdir() if re.fullmatch(pattern, path.name)]

    def _next_number(self) -> str:
        if not self._count:
            self._folder.mkdir(parents=True, exist_ok=True)
            for path in self._dumped():
                path.unlink()
        if self._count == 10**self._digits:
            # Sorted order stays the order of the stages.
            self._digits += 1
            for path in self._dumped():
                path.rename(path.with_name(f"0{path.name}"))
        self._count += 1
        return f"{self._count - 1:0{self._digits}}"
