"""Reads, verifies and prints modules in any mix of the four dialects."""

import io
import re
from collections.abc import Iterable
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, IntegerAttr, ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError, VerifyException

from dialects.diagnostics import Error, limits
from dialects.fabric import FABRIC
from dialects.kernel import KERNEL
from dialects.nn import NN, NnOp
from dialects.pe import PE
from dialects.syntax import TextParser
from dialects.upgrade import UnversionedParser, add_tables

DIALECTS = (NN, KERNEL, FABRIC, PE)
# Text that states no version is of version 1, or was written by hand: see `dialects.upgrade`.
VERSION, _VERSION_KEY = 2, "waferc.version"
_MOST_QUOTED = 1000
# Strings, comments and arrows come first, so that the brackets in them do not count.
_TOKENS = re.compile(
    r'"(?:[^"\\\n]++|\\.)*+"?|//.*|->|[][(){}<>]|\bdense(?=\s*<)'
    r"|\bwaferc\.version\s*=\s*(?P<version>\w+)"
)


def make_context() -> Context:
    context = Context()
    for dialect in (Builtin, *DIALECTS):
        context.load_dialect(dialect)
    return context


def _describe(op: Operation, position: int) -> str:
    layer = f" from {op.layer!r}" if isinstance(op, NnOp) and op.layer else ""
    return f"op {position} ({op.name}{layer})"


def _verify_ops(ops: Iterable[Operation], defined: set[SSAValue]) -> None:
    for position, op in enumerate(ops):
        try:
            if not defined.issuperset(op.operands):
                raise VerifyException("uses a value before its definition")
            for region in op.regions:
                inner = [inner for block in region.blocks for inner in block.ops]
                _verify_ops(inner, defined)
                defined.difference_update(value for each in inner for value in each.results)
            op.verify_()
        except (VerifyException, Error) as error:
            raise Error(f"{_describe(op, position)}: {error}") from None
        defined.update(op.results)


def verify(module: ModuleOp) -> None:
    """Each op's own rules, and the order that xDSL does not check, in a short error."""
    _verify_ops(module.ops, set())
    try:
        module.verify_()
    except VerifyException as error:
        raise Error(str(error)) from None


def module_text(module: ModuleOp, generic: bool = False) -> str:
    """Only text has a version: a module in memory is always of the current one."""
    text = io.StringIO()
    module.attributes[_VERSION_KEY] = IntegerAttr(VERSION, 64)
    try:
        # The generic form has no place for a layer's name but the location.
        Printer(text, print_generic_format=generic, print_debuginfo=generic).print_op(module)
    finally:
        del module.attributes[_VERSION_KEY]
    return text.getvalue() + "\n"


def _is_versioned(text: str, name: str) -> bool:
    stated = next((token["version"] for token in _TOKENS.finditer(text) if token["version"]), None)
    if stated and stated != str(VERSION):
        raise Error(
            f"{name}: the IR has version {stated[:20]}, and this waferc reads {VERSION}. "
            "Upgrade waferc, or write the IR again with this one."
        )
    return stated is not None


def _check_before_parsing(text: str, name: str) -> None:
    """xDSL's parser recurses without limit, and builds a `dense<0>` of any size in full."""
    depth = 0
    for token in _TOKENS.finditer(text):
        depth = max(depth + (token[0] in "([{<") - (token[0] in ")]}>"), 0)
        if token[0] == "dense":
            fault = "waferc's ops take no dense attribute. Write `values = [...]`"
        elif depth > limits.MOST_NESTING:
            fault = f"brackets nest past the limit of {limits.MOST_NESTING}. Close some"
        else:
            continue
        line = text.count("\n", 0, token.start()) + 1
        raise Error(f"{name}:{line}: {fault}.")


def parse_module(text: str, name: str = "<text>") -> ModuleOp:
    _check_before_parsing(text, name)
    parser = TextParser if _is_versioned(text, name) else UnversionedParser
    try:
        module = parser(make_context(), text, name).parse_module()
    except ParseError as error:
        if len(quoted := str(error).rstrip()) > _MOST_QUOTED:
            line = text.count("\n", 0, error.span.start) + 1
            quoted = f"{name}:{line}: {error.msg}"
        raise Error(quoted) from None
    except Exception as error:
        # For some mistakes, such as an enormous number, xDSL raises no error of its own.
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise Error(f"{name}: cannot be parsed ({cause}). Correct the text.") from None
    module.attributes.pop(_VERSION_KEY, None)
    try:
        verify(module)
        if parser is UnversionedParser:
            add_tables(module)
    except Error as error:
        raise Error(f"{name}: {error}") from None
    return module


def read_module(path: str | Path) -> ModuleOp:
    try:
        contents = limits.read_at_most(Path(path), limits.MOST_IR_BYTES, "IR text")
        text = io.TextIOWrapper(io.BytesIO(contents), "utf-8-sig").read()
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "not UTF-8 text")
        raise Error(f"{path}: {cause}. Name a file of IR text.") from None
    return parse_module(text, str(path))
