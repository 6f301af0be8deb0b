"""Click's flags: those made from the library's declared options, and those that several commands share."""

import dataclasses
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import click

from jaxship_versions.declarations import Option, Options, options_of
from jaxship_versions.errors import UsageError
from jaxship_versions.options import ExportOptions
from jaxship_versions.targets import target_names

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

PATH = click.Path(readable=False)  # The library words what is missing; this gives shells their completion.
_QUOTED_LENGTH = 80  # Of a value that an error repeats.


def flags_of(record: type[Options], *, deniable: bool = False, listed: type[Options] | None = None) -> Callable[[F], F]:
    """A decorator that gives a command one flag for each option of `record`.

    With `deniable`, every switch also has `--no-NAME`, to overrule a recipe. If there is a `listed` record, the help
    shows its options alone.
    """

    def decorate(command: F) -> F:
        # Click lists the flag that was added last at the top.
        for option in reversed(list(options_of(record).values())):
            hidden = listed is not None and option.name not in options_of(listed)
            command = _flag(option, deniable=deniable, hidden=hidden)(command)
        return command

    return decorate


def shared(name: str, **changes: Any) -> Callable[[F], F]:
    """One of `export`'s flags, for another command. `changes` replace fields of its `About`."""
    option = options_of(ExportOptions)[name]
    about = dataclasses.replace(option.about, **changes)
    return _flag(dataclasses.replace(option, about=about))


def _flag(option: Option, *, deniable: bool = False, hidden: bool = False) -> Callable[[F], F]:
    about = option.about
    help = _help(option)
    if option.type is bool:
        spelling = option.flag
        if option.can_be_denied and (deniable or option.default):
            spelling += "/--no-" + option.flag.removeprefix("--")
        return click.option(spelling, option.name, is_flag=True, default=option.default, help=help, hidden=hidden)
    if about.pair_value is not None:
        read_value = about.pair_value

        def to_dict(_context: click.Context, _parameter: click.Parameter, items: Sequence[str]) -> object:
            return assignments(option.flag, about.metavar, items, read_value) or option.default

        return repeated(option.flag, option.name, about.metavar, help, callback=to_dict, hidden=hidden)

    details: dict[str, Any] = {"type": _click_type(option), "metavar": about.metavar or None, "help": help}
    if option.choices:
        details["metavar"] = "|".join(option.choices)
        details["shell_complete"] = _completing(lambda: option.choices)
    elif about.completions is not None:
        details["shell_complete"] = _completing(about.completions)
    if about.repeatable:
        details["multiple"] = True
        details["callback"] = lambda _context, _parameter, items: items or option.default
    else:
        details["default"] = option.default
    return click.option(option.flag, option.name, hidden=hidden, **details)


def _click_type(option: Option) -> Any:
    """What reads the flag's text. An option that takes text in Python, among other things, is given the text."""
    if option.about.is_path:
        return PATH
    accepted = typing.get_args(option.type) or (option.type,)
    if str in accepted:
        return click.STRING
    if float in accepted:
        return click.FLOAT
    if int in accepted:
        return click.INT
    return click.STRING


def _help(option: Option) -> str:
    text = option.about.help
    if option.about.repeatable or option.about.pair_value is not None:
        text += " Repeatable."
    default = option.about.default_text
    if option.default is True:
        default = option.flag.removeprefix("--")
    elif not default and option.type is not bool and option.default not in (None, ()):
        default = str(option.default)
    if default:
        text += f"  [default: {default}]"
    return text


def _completing(choices: Callable[[], Sequence[str]]) -> Callable[..., list[str]]:
    def complete(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
        return [choice for choice in choices() if choice.startswith(typed)]

    return complete


def target(help: str, name: str = "target", **details: Any) -> Callable[[F], F]:
    """`--target`, for a command that gives it a meaning of its own."""
    complete = _completing(target_names)
    return click.option("--target", name, metavar="TARGET", help=help, shell_complete=complete, **details)


def repeated(flag: str, name: str, metavar: str, help: str, **details: Any) -> Callable[[F], F]:
    """A repeatable flag, which the command gets as a tuple."""
    return click.option(flag, name, multiple=True, metavar=metavar, help=help, **details)


def pairs(flag: str, name: str, form: str, parse: Callable[[str], object], help: str) -> Callable[[F], F]:
    """A repeatable `NAME=VALUE`, which the command gets as a dict."""

    def to_dict(_context: click.Context, _parameter: click.Parameter, items: Sequence[str]) -> dict[str, object]:
        return assignments(flag, form, items, parse)

    return repeated(flag, name, form, help, callback=to_dict)


def assignments(flag: str, form: str, items: Iterable[str], parse: Callable[[str], T]) -> dict[str, T]:
    """Read each `NAME=VALUE` of a repeatable flag. `form` is how an error says that it should be written."""
    values: dict[str, T] = {}
    for item in items:
        name, _, text = item.partition("=")
        name = name.strip()
        text = text.strip()
        malformed = UsageError(f"{flag} takes {form}, not {item[:_QUOTED_LENGTH]!r}")
        if not name or not text:
            raise malformed
        if name in values:
            raise UsageError(f"{flag} gives {name!r} twice")
        try:
            values[name] = parse(text)
        except (ValueError, RecursionError):
            raise malformed from None
    return values


def output(name: str, metavar: str, help: str, required: bool = True) -> Callable[[F], F]:
    """`-o`, which the command gets as `name`."""
    return click.option("-o", "--output", name, required=required, type=PATH, metavar=metavar, help=help)


base = output("base", "BASE", "The folder, or object store URL, of the numbered versions.")
device = shared("device")
tensorflow = shared("tensorflow")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
hashes = click.option(
    "--hashes/--no-hashes", default=True, help="Check the files against the manifest's hashes.  [default: hashes]"
)
timeout = click.option(
    "--timeout",
    type=click.FloatRange(0, 10**6, min_open=True),
    default=600.0,
    metavar="SECONDS",
    help="How long a load or a request may take.  [default: 600]",
)
