"""An option's value as TOML gives it: checked against the declared type, and with its paths made absolute."""

import os
import types
import typing
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from jaxship_versions.declarations import Option, parse_number
from jaxship_versions.errors import UsageError

_QUOTED_LENGTH = 80  # Of a value that an error repeats.
_FILE_WORDS = {"FILE", "DIR", "PATH"}
"""What stands for a path in a flag's metavar."""
_SCALARS: dict[object, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "true or false"),
    int: ((int,), "a whole number"),
    float: ((int, Decimal), "a number"),
    str: ((str,), "a string"),
    os.PathLike: ((str,), "a string"),
    Literal: ((str,), "a string"),
}
"""For each declared type, the types of TOML's values that it takes, and those in words."""


class _WrongType(Exception):
    """A value does not fit the type that it was tried as."""


def convert(option: Option, value: object) -> object:
    """Return a TOML value, whose floats are `Decimal`s, as the option's keyword takes it, or raise `UsageError`."""
    try:
        converted = _as_type(value, option.type)
    except _WrongType:
        raise UsageError(f"expected {_describe(option.type)}, not {_quoted(value)}") from None

    entries = _entries(converted)
    if _path_form(option) is not None:
        for entry in entries:
            if not isinstance(entry, str | list | dict) or entry == "":
                raise UsageError(f"expected a path, not {_quoted(entry)}")
    if float in _alternatives(option.type):
        for entry in entries:
            if isinstance(entry, str):  # It is written as for the flag: a number, or NAME=NUMBER.
                parse_number("the value", entry.rpartition("=")[2])
    option.parse(converted)
    return converted


def anchor(option: Option, value: object, folder: Path) -> object:
    """`value`, with each relative path in it taken from `folder`."""
    form = _path_form(option)
    if form is None:
        return value

    def anchored(entry: object) -> object:
        if not isinstance(entry, str):
            return entry
        path = absolute(entry, folder)
        is_a_list = form == "list or path" and "," in entry and not os.path.exists(path)
        return entry if is_a_list else path

    if isinstance(value, Mapping):
        return {name: anchored(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [anchored(entry) for entry in value]
    return anchored(value)


def absolute(path: str, folder: Path) -> str:
    """A path as seen from `folder`, with `~` expanded. A URL stays as it is."""
    if "://" in path:
        return path
    return str(folder / os.path.expanduser(path))


def _path_form(option: Option) -> Literal["path", "list or path"] | None:
    """Whether the option's values are paths. Those of `NAME=FILE` are, and those of `NAME=A,B,...|FILE` may be."""
    forms = set(option.about.metavar.rpartition("=")[2].split("|"))
    if forms & _FILE_WORDS and forms - _FILE_WORDS:
        return "list or path"
    if option.about.is_path or forms & _FILE_WORDS:
        return "path"
    return None


def _entries(value: object) -> list[object]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list):
        return value
    return [value]


def _alternatives(declared: Any) -> list[Any]:
    """The members of a union, or else the type itself. TOML has no None."""
    if typing.get_origin(declared) in (typing.Union, types.UnionType):
        return [member for member in typing.get_args(declared) if member is not types.NoneType]
    return [declared]


def _as_type(value: object, declared: Any) -> object:
    for member in _alternatives(declared):
        try:
            return _as_member(value, member)
        except _WrongType:
            continue
    raise _WrongType


def _as_member(value: object, declared: Any) -> object:
    kind = typing.get_origin(declared) or declared
    if kind in _SCALARS:
        accepted, _ = _SCALARS[kind]
        if type(value) not in accepted:
            raise _WrongType
        return _plain(value)
    if _is_subclass(kind, Mapping):
        if not isinstance(value, dict):
            raise _WrongType
        return _as_table(value, _element_type(declared))
    if _is_subclass(kind, Iterable):
        items = value if isinstance(value, list) else [value]  # One item stands for a list of one.
        return [_as_type(item, _element_type(declared)) for item in items]
    return _plain(value)


def _as_table(table: dict[str, object], element_type: Any) -> dict[str, object]:
    """A table of values. TOML reads `batch.ids = ...` as a table in a table, and here it is one name again."""
    converted = {}
    for name, value in table.items():
        try:
            converted[name] = _as_type(value, element_type)
        except _WrongType:
            if not isinstance(value, dict) or not value:
                raise
            for inner_name, inner_value in _as_table(value, element_type).items():
                converted[f"{name}.{inner_name}"] = inner_value
    return converted


def _is_subclass(kind: object, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


def _element_type(declared: Any) -> Any:
    """The type of a list's items, or of a mapping's values."""
    arguments = [argument for argument in typing.get_args(declared) if argument is not Ellipsis]
    return arguments[-1] if arguments else Any


def _plain(value: object) -> object:
    """A value as JSON would give it. No option takes a date or a time."""
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if not isinstance(value, str | int):
        raise _WrongType
    return value


def _describe(declared: Any) -> str:
    """A declared type in TOML's words."""
    words = []
    for member in _alternatives(declared):
        kind = typing.get_origin(member) or member
        if kind in _SCALARS:
            words.append(_SCALARS[kind][1])
        elif _is_subclass(kind, Iterable):
            container = "a table" if _is_subclass(kind, Mapping) else "a list"
            words.append(f"{container} (each entry {_describe(_element_type(member))})")
        else:
            words.append("a value")
    return " or ".join(dict.fromkeys(words))


def _quoted(value: object) -> str:
    try:
        text = repr(_plain(value))
    except _WrongType:
        text = str(value)
    return text[:_QUOTED_LENGTH]
