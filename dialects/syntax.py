"""The text form of plain records, shared by all four dialects: `{key = value, ...}`."""

import contextlib
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from xdsl.ir import Attribute, Data, Operation
from xdsl.irdl import IRDLOperation, irdl_attr_definition, prop_def
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer

from wafer_model.errors import Error
from wafer_model.records import from_plain, to_plain

T = TypeVar("T")
_WORDS = {"true": True, "false": False, "none": None}


class Symbol(str):
    """A name that is printed as a reference: `@name`."""


class TextParser(Parser):
    """xDSL prints a string that is not ASCII with escapes, and would read it back as bytes."""

    def parse_optional_str_literal(self) -> str | None:
        if (escaped := self.parse_optional_bytes_literal()) is not None:
            return escaped.decode(errors="replace")
        return super().parse_optional_str_literal()


def print_plain(printer: Printer, value: Any) -> None:
    def print_entry(entry: tuple[str, Any]) -> None:
        printer.print_string(f"{entry[0]} = ")
        print_plain(printer, entry[1])

    if isinstance(value, dict):
        with printer.in_braces():
            printer.print_list(value.items(), print_entry)
    elif isinstance(value, list):
        with printer.in_square_brackets():
            printer.print_list(value, lambda item: print_plain(printer, item))
    elif isinstance(value, Symbol):
        printer.print_symbol_name(str(value))
    elif isinstance(value, str):
        printer.print_string_literal(value)
    elif isinstance(value, float):
        # The lexer wants a point in every float, which repr leaves out of 1e-05.
        text = repr(value)
        printer.print_string(text if "." in text else np.format_float_scientific(value, trim="0"))
    else:
        printer.print_string(str(value).lower())


def parse_plain(parser: AttrParser) -> Any:
    def parse_entry() -> tuple[str, Any]:
        key = parser.parse_identifier()
        parser.parse_punctuation("=")
        return key, parse_plain(parser)

    entries = parser.parse_optional_comma_separated_list(parser.Delimiter.BRACES, parse_entry)
    if entries is not None:
        return dict(entries)
    items = parser.parse_optional_comma_separated_list(
        parser.Delimiter.SQUARE, lambda: parse_plain(parser)
    )
    if items is not None:
        return items
    if (text := parser.parse_optional_str_literal()) is not None:
        return text
    if (escaped := parser.parse_optional_bytes_literal()) is not None:
        return escaped.decode(errors="replace")
    if (symbol := parser.parse_optional_symbol_name()) is not None:
        return symbol.data
    for word, value in _WORDS.items():
        if parser.parse_optional_keyword(word):
            return value
    return parser.parse_number()


def parse_fields(parser: AttrParser) -> dict[str, Any]:
    """`{key = value, ...}`, or nothing."""
    return parse_plain(parser) if parser._current_token.text == "{" else {}


def print_fields(printer: Printer, fields: dict[str, Any]) -> None:
    if fields:
        printer.print_string(" ")
        print_plain(printer, fields)


@contextlib.contextmanager
def located(parser: AttrParser) -> Generator[None]:
    """Reports a bad record at the place in the text where it begins."""
    start = parser.pos
    try:
        yield
    except Error as error:
        parser.raise_error(str(error), start)


def parse_checked(parser: AttrParser, make: Callable[[Any], T]) -> T:
    with located(parser):
        return make(parse_plain(parser))


_RECORD_TYPES: dict[str, type] = {}


def register_records(*kinds: type) -> None:
    """Lets the generic form, which names a record's class, parse these."""
    _RECORD_TYPES.update({kind.__name__: kind for kind in kinds})


@irdl_attr_definition
class RecordAttr(Data[Any]):
    """A frozen dataclass as an attribute."""

    name = "nn.record"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Any:
        with parser.in_angle_brackets():
            kind = _RECORD_TYPES.get(parser.parse_identifier())
            if kind is None:
                parser.raise_error("unknown kind of record")
            return parse_checked(parser, lambda plain: from_plain(kind, plain))

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_string(f"{type(self.data).__name__} ")
            print_plain(printer, to_plain(self.data))


class RecordData(Data[T]):
    """The base of an attribute that holds one RECORD: `#dialect.name<{key = value, ...}>`."""

    RECORD: ClassVar[Any]

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> T:
        with parser.in_angle_brackets():
            return parse_checked(parser, lambda plain: from_plain(cls.RECORD, plain))

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_plain(printer, to_plain(self.data))

    @classmethod
    def _key(cls) -> str:
        return cls.name.partition(".")[2]

    @classmethod
    def of(cls, op: Operation) -> T | None:
        """The record that `set_on` gave to this op, if any."""
        found = op.attributes.get(cls._key())
        return found.data if isinstance(found, cls) else None

    @classmethod
    def set_on(cls, op: Operation, record: T) -> None:
        op.attributes[cls._key()] = cls(record)


def parse_attributes(parser: Parser) -> dict[str, Attribute]:
    """The `attributes {...}` that a pass may have added to an op."""
    found = parser.parse_optional_attr_dict_with_keyword()
    return dict(found.data) if found else {}


if TYPE_CHECKING:

    class Holding(Generic[T]): ...

else:

    class Holding:
        """Generic for the type checker alone: xDSL would read the parameter as a constraint."""

        def __class_getitem__(cls, _: object) -> type:
            return cls


class RecordOp(IRDLOperation, Holding[T]):
    """An op that is one record: no operands and no results."""

    RECORD: ClassVar[type]
    fields = prop_def(RecordAttr)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "RECORD"):
            register_records(cls.RECORD)

    def __init__(self, record: T) -> None:
        super().__init__(properties={"fields": RecordAttr(record)})

    @property
    def record(self) -> T:
        return self.fields.data

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(parse_checked(parser, lambda plain: from_plain(cls.RECORD, plain)))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        print_plain(printer, to_plain(self.record))
