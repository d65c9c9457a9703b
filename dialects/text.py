"""Reads, verifies and prints modules in any mix of the four dialects."""

import io
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError, VerifyException

from dialects.diagnostics import Error
from dialects.fabric import FABRIC
from dialects.kernel import KERNEL, GroupOp, site_of
from dialects.nn import NN, NnOp
from dialects.pe import PE

DIALECTS = (Builtin, NN, KERNEL, FABRIC, PE)


def make_context() -> Context:
    context = Context()
    for dialect in DIALECTS:
        context.load_dialect(dialect)
    return context


def _describe(op: Operation, position: int) -> str:
    layer = f" from {op.layer!r}" if isinstance(op, NnOp) and op.layer else ""
    return f"op {position} ({op.name}{layer})"


def verify(module: ModuleOp) -> None:
    """Each op's own rules, and the order and names that xDSL does not check, in a short error."""
    groups = {op.record.name for op in module.ops if isinstance(op, GroupOp)}
    defined: set[SSAValue] = set()
    for position, op in enumerate(module.ops):
        try:
            if not defined.issuperset(op.operands):
                raise VerifyException("uses a value before its definition")
            if (site := site_of(op)) and site.group not in groups:
                raise VerifyException(f"there is no kernel.group {site.group!r}")
            for inner in op.walk():
                inner.verify_()
        except VerifyException as error:
            raise Error(f"{_describe(op, position)}: {error}") from None
        defined.update(op.results)


def module_text(module: ModuleOp, generic: bool = False) -> str:
    text = io.StringIO()
    Printer(text, print_generic_format=generic).print_op(module)
    return text.getvalue() + "\n"


def parse_module(text: str, name: str = "<text>") -> ModuleOp:
    try:
        module = Parser(make_context(), text, name).parse_module()
    except ParseError as error:
        raise Error(str(error).rstrip()) from None
    try:
        verify(module)
    except Error as error:
        raise Error(f"{name}: {error}") from None
    return module


def read_module(path: str | Path) -> ModuleOp:
    try:
        text = Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "not UTF-8 text")
        raise Error(f"{path}: {cause}. Name a file of IR text.") from None
    return parse_module(text, str(path))
