"""How an option is declared, listed and checked. The options themselves are in `options.py`."""

import dataclasses
import inspect
import math
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar, Literal

from jaxship_versions.errors import UsageError, suggest

DENIAL_PREFIX = "no_"
"""How the name of an option begins that turns another off, as `no_buckets` does `buckets`."""


@dataclass(frozen=True)
class About:
    """What a field's name, type and default do not say about an option. Only `help` is required."""

    help: str
    """Whole sentences that suit both `--help` and the Python docstring."""
    _: KW_ONLY
    python_help: str = ""
    """What only the docstring adds, such as the forms that the keyword takes."""
    default_text: str = ""
    """What happens when the option is left out, where the default value does not say it."""
    flag: str = ""
    """The flag, where it is not the name with dashes."""
    metavar: str = ""
    """What stands for the flag's value in `--help`."""
    is_path: bool = False
    """Whether a shell should complete the value as a path."""
    completions: Callable[[], Sequence[str]] | None = None
    """Lists the values that a shell should offer. A `Literal` needs none."""
    repeatable: bool = False
    """Whether the flag may be given several times, to make a list."""
    pair_value: Callable[[str], object] | None = None
    """Makes the flag a repeatable `NAME=VALUE`, for a mapping. It reads one VALUE, or raises `ValueError`."""
    parse: Callable[[Any], object] | None = None
    """Checks a value other than None, from any source, and returns it in the form that the record keeps."""
    savedmodel_only: bool = False
    """Whether the single-file formats refuse the option."""


@dataclass(frozen=True)
class Option:
    """One option of a record, with all that was declared about it."""

    name: str
    """The Python keyword, and the record's attribute."""
    type: Any
    default: Any
    about: About

    @property
    def flag(self) -> str:
        return self.about.flag or "--" + self.name.replace("_", "-")

    @property
    def choices(self) -> tuple[str, ...]:
        """The only values that it takes, if its type is a `Literal`."""
        if typing.get_origin(self.type) is Literal:
            return typing.get_args(self.type)
        return ()

    @property
    def can_be_denied(self) -> bool:
        """Whether `--no-` may go before its flag."""
        return self.type is bool and not self.name.startswith(DENIAL_PREFIX)

    def parse(self, value: object) -> object:
        """Return `value` as the record keeps it, or raise `UsageError`."""
        if self.choices:
            return parse_choice(self.name, value, self.choices)
        if self.about.parse is not None and value is not None:
            return self.about.parse(value)
        if self.type in (float, float | None) and value is not None:
            return parse_number(self.name, value)
        return value

    def is_set(self, value: object) -> bool:
        """Whether `value` asks for something other than the default. An empty collection does not.

        Nor does True or False for an option such as `buckets`, where they ask for no particular value.
        """
        if isinstance(value, bool) and self.default is None:
            return False
        if isinstance(value, list | tuple | Mapping):
            return len(value) > 0
        if value is None:
            return False
        return self.default is None or bool(value != self.default)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A record whose fields are options, each written `name: Annotated[type, About(...)] = default`.

    Making a record checks its values. A record takes in the options of the records that it inherits from.
    """

    reworded: ClassVar[Mapping[str, str]] = {}
    """Other help, by name, for inherited options that mean something a little different in this record."""

    def __post_init__(self) -> None:
        for option in options_of(type(self)).values():
            object.__setattr__(self, option.name, option.parse(getattr(self, option.name)))

    def keywords(self, record: "type[Options]") -> dict[str, Any]:
        """The values of the options that this record has inherited from `record`, by name."""
        return {name: getattr(self, name) for name in options_of(record)}


def options_of(record: type) -> dict[str, Option]:
    """A record's options by name: those of its bases from left to right, and then its own."""
    options: dict[str, Option] = {}
    for base in record.__bases__:
        options.update(options_of(base))
    for name, annotation in inspect.get_annotations(record).items():
        origin: object = typing.get_origin(annotation)
        if origin is Annotated:
            value_type, about = typing.get_args(annotation)
            options[name] = Option(name, value_type, getattr(record, name), about)
    for name, text in vars(record).get("reworded", {}).items():
        about = dataclasses.replace(options[name].about, help=text, default_text="")
        options[name] = dataclasses.replace(options[name], about=about)
    return options


def parse_number(what: str, given: object) -> float:
    """Return the finite number that `given` spells, or raise `UsageError`."""
    try:
        number = float(str(given))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"{what} is a finite number, not {given!r}")
    return number


def parse_choice(what: str, given: object, choices: Sequence[str]) -> str:
    """Return the one of `choices` that `given` spells, in any case, or raise `UsageError`."""
    name = str(given).strip().lower()
    if name not in choices:
        raise UsageError(f"{what} is {' or '.join(choices)}, not {given!r}{suggest(name, choices)}")
    return name
