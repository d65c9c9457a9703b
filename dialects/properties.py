"""Ops whose properties are the fields of a dataclass, each as the builtin attribute of its type."""

import dataclasses
import functools
import struct
import typing
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from xdsl.dialects.builtin import (
    I64,
    ArrayAttr,
    BoolAttr,
    DenseArrayBase,
    DictionaryAttr,
    FloatAttr,
    IntegerAttr,
    StringAttr,
    SymbolRefAttr,
    i1,
    i64,
)
from xdsl.ir import Attribute, Operation
from xdsl.irdl import IRDLOperation, irdl_op_definition, opt_prop_def, prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from dialects.syntax import Holding, Symbol, parse_checked, print_plain
from wafer_model.errors import Error, ShapeError
from wafer_model.records import from_plain, to_plain

T = TypeVar("T")


class Form(NamedTuple):
    """How a field is held: the attribute's type, and the way from a value to one."""

    constraint: Any
    make: Callable[[Any], Attribute]


_remembered = functools.lru_cache(maxsize=4096)
_FORMS: dict[Any, Form] = {
    str: Form(StringAttr, _remembered(StringAttr)),
    bool: Form(BoolAttr, _remembered(BoolAttr.from_bool)),
    int: Form(IntegerAttr[I64], _remembered(lambda n: IntegerAttr(int(n), i64))),
    float: Form(FloatAttr, lambda x: FloatAttr(float(x), 64)),
    tuple[int, ...]: Form(
        DenseArrayBase[I64], _remembered(lambda ns: DenseArrayBase.from_list(i64, ns))
    ),
}


def _form_of(kind: Any) -> Form:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in _FORMS:
        return _FORMS[kind]
    if origin is Literal:
        return _FORMS[type(arguments[0])]
    if origin in (typing.Union, UnionType):
        return _form_of(next(each for each in arguments if each is not NoneType))
    if origin is tuple:
        item = _form_of(arguments[0])
        return Form(ArrayAttr, lambda items: ArrayAttr(map(item.make, items)))
    raise TypeError(f"no attribute holds a {kind}: add one to dialects/properties.py")


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, ArrayAttr):
        return [_plain(item) for item in attribute.data]
    if isinstance(attribute, DictionaryAttr):
        return {key: _plain(item) for key, item in attribute.data.items()}
    if isinstance(attribute, SymbolRefAttr):
        return Symbol(attribute.root_reference.data)
    if isinstance(attribute, DenseArrayBase):
        return list(attribute.get_values())
    if isinstance(attribute, IntegerAttr) and attribute.type == i1:
        return bool(attribute.value.data)
    if isinstance(attribute, IntegerAttr | FloatAttr):
        return attribute.value.data
    data: Any = getattr(attribute, "data", attribute)
    return data.tagged() if hasattr(data, "tagged") else data


def attribute_of(plain: Any) -> Attribute:
    """A dictionary of scalars and symbols, or one of those."""
    if isinstance(plain, dict):
        return DictionaryAttr({key: attribute_of(item) for key, item in plain.items()})
    return (
        SymbolRefAttr(str(plain)) if isinstance(plain, Symbol) else _FORMS[type(plain)].make(plain)
    )


class FieldsOp(IRDLOperation, Holding[T]):
    """`dialect.op {field = value, ...}`. Define one with `fields_op_definition`."""

    RECORD: ClassVar[type]
    # The fields that the op's name decides, and that are therefore not properties.
    FIXED: ClassVar[Mapping[str, Any]] = {}
    # The fields that operands, results or symbols give, in `_context`.
    OUTSIDE: ClassVar[tuple[str, ...]] = ()
    # The fields that take another attribute than their type's.
    FORMS: ClassVar[Mapping[str, Form]] = {}
    # For each property: its default as text, which tells -0.0 from 0.0, and its form.
    FIELDS: ClassVar[Mapping[str, tuple[str, Form]]] = {}

    def __init__(self, record: T) -> None:
        Operation.__init__(self)
        self.record = record

    @property
    def record(self) -> T:
        """The properties as a dataclass. It is made again only when they have changed."""
        known, context = self.__dict__.get("_known"), self._context()
        if known is None or known[0] != self.properties or known[2] != context:
            record = self.record_from(self._with_context(self.plain_properties()))
            known = self._known = (self.properties.copy(), record, context)
        return known[1]

    @record.setter
    def record(self, record: T) -> None:
        fixed = self.FIXED.items()
        if type(record) is not self.RECORD or any(getattr(record, k) != v for k, v in fixed):
            raise Error(f"{self.name} cannot hold {record}")
        for key, (default, form) in self.FIELDS.items():
            if repr(value := getattr(record, key)) == default:
                self.properties.pop(key, None)
                continue
            try:
                self.properties[key] = form.make(value)
            except (VerifyException, ValueError, struct.error):
                raise ShapeError(f"{self.name} needs {key} to fit in 64 bits") from None
        self._known = (self.properties.copy(), record, self._context())

    def _context(self) -> Any:
        """What the record depends on, beside the properties."""
        return None

    def _with_context(self, plain: dict[str, Any]) -> dict[str, Any]:
        return plain

    def plain_properties(self) -> dict[str, Any]:
        return {key: _plain(self.properties[key]) for key in self.FIELDS if key in self.properties}

    @classmethod
    def record_from(cls, plain: Any) -> T:
        return from_plain(cls.RECORD, {**plain, **cls.FIXED} if cls.FIXED else plain)

    def plain_fields(self) -> dict[str, Any]:
        record = self.record
        return {k: to_plain(getattr(record, k)) for k in self.FIELDS if k in self.properties}

    def clone_without_regions(self, *args: Any, **kwargs: Any) -> Self:
        clone = super().clone_without_regions(*args, **kwargs)
        clone._known = self.__dict__.get("_known")
        return clone

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return parse_checked(parser, lambda plain: cls(cls.record_from(plain)))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        print_plain(printer, self.plain_fields())

    def verify_(self) -> None:
        try:
            _ = self.record
        except Error as error:
            raise VerifyException(str(error)) from None


Defined = TypeVar("Defined", bound=type[FieldsOp[Any]])
_field_types = functools.cache(typing.get_type_hints)


def fields_op_definition(cls: Defined) -> Defined:
    """As `irdl_op_definition`, after declaring a property for each field that the class lacks."""
    fields = {}
    for field in dataclasses.fields(cls.RECORD):
        given = field.name in (*cls.FIXED, *cls.OUTSIDE)
        if given or isinstance(getattr(cls, field.name, None), property):
            continue
        form = cls.FORMS.get(field.name) or _form_of(_field_types(cls.RECORD)[field.name])
        define = prop_def if field.default is dataclasses.MISSING else opt_prop_def
        accessor = f"{field.name}_" if hasattr(cls, field.name) else field.name
        setattr(cls, accessor, define(form.constraint, prop_name=field.name))
        fields[field.name] = (repr(field.default), form)
    irdl_op_definition(cls).FIELDS = fields
    return cls
