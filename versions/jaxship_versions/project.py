"""Reading `[tool.jaxship]` and its recipes, the tables `[tool.jaxship.models.NAME]`, from a `pyproject.toml`."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from jaxship_versions import toml_values
from jaxship_versions.declarations import About, Option, options_of
from jaxship_versions.errors import UsageError, suggest
from jaxship_versions.options import ExportOptions, ModelOptions, SettingOptions

SOURCE = Option("source", str, None, About("The function or the model."))
OUTPUT = Option("output", str, None, About("The base folder.", is_path=True))
_SHARED = "tool.jaxship"
_MODELS = "models"


@dataclass(frozen=True)
class Table:
    """The options that one place gives."""

    origin: str
    """The place, in words for the user."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """By the option's name, as its keyword takes them."""


@dataclass(frozen=True)
class Project:
    """What a `pyproject.toml` says. The paths in its tables have been made absolute."""

    file: Path
    shared: Table
    recipes: Mapping[str, Table]

    def tables(self, recipe: str | None) -> list[Table]:
        """The tables that apply to a recipe, or to an export that has none. The first wins."""
        if recipe is None:
            return [self.shared]
        if recipe not in self.recipes:
            names = ", ".join(self.recipes) or "none"
            raise UsageError(f"{self.file} has no recipe {recipe!r} (it has {names}){suggest(recipe, self.recipes)}")
        return [self.recipes[recipe], self.shared]


def recipe_options() -> dict[str, Option]:
    """Everything that a table may set, by name."""
    return {SOURCE.name: SOURCE, OUTPUT.name: OUTPUT, **options_of(ModelOptions), **options_of(ExportOptions)}


def key_of(name: str) -> str:
    """The usual spelling of an option's name, or of a key."""
    return name.strip().lower().replace("_", "-")


def is_recipe_name(word: str) -> bool:
    """Whether a word could be a recipe's name, and not only a path or a source."""
    return bool(word.strip(". ")) and "/" not in word and ":" not in word


def find() -> Project | None:
    """The nearest `pyproject.toml` that has a `[tool.jaxship]` table, from the working directory upward."""
    start = Path.cwd()
    for folder in (start, *start.parents):
        file = folder / "pyproject.toml"
        if not file.is_file():
            continue
        try:
            # A Decimal keeps its digits, so that `target = 2.20` does not become 2.2.
            document = tomllib.loads(file.read_text(encoding="utf-8-sig"), parse_float=Decimal)
            tools = document.get("tool")
            if isinstance(tools, dict) and "jaxship" in tools:
                return _read_project(tools["jaxship"], file)
        except (OSError, ValueError, ArithmeticError, RecursionError) as error:
            raise UsageError(f"cannot read {file}: {error}") from None
    return None


def _read_project(content: object, file: Path) -> Project:
    shared = {}
    recipes = {}
    for key, value in _require_table(content, _SHARED, file).items():
        if key_of(key) != _MODELS:
            shared[key] = value
            continue
        for name, recipe in _require_table(value, "tool.jaxship.models", file).items():
            title = f"tool.jaxship.models.{name}"
            if not is_recipe_name(name):
                raise UsageError(f"[{title}] in {file} has a name that would be taken for a path or a source")
            recipes[name] = _read_table(_require_table(recipe, title, file), title, file)
    return Project(file, _read_table(shared, _SHARED, file), recipes)


def _require_table(content: object, title: str, file: Path) -> dict[str, object]:
    if not isinstance(content, dict):
        raise UsageError(f"{title} in {file} must be a table")
    return content


def _read_table(content: Mapping[str, object], title: str, file: Path) -> Table:
    """A table's values under the options' own names, however its keys are spelt."""
    origin = f"[{title}] in {file}"
    spellings = _spellings()
    values = {}
    for key, value in content.items():
        if key_of(key) not in spellings:
            hint = suggest(key_of(key), [*spellings, _MODELS] if title == _SHARED else spellings)
            raise UsageError(f"{origin} has an unknown key {key!r}{hint}")
        option, is_denial = spellings[key_of(key)]
        if option.name in values:
            raise UsageError(f"{origin} sets {key_of(option.name)} twice")
        try:
            converted = _read_value(option, value, file.parent)
        except UsageError as error:
            raise UsageError(f"{key} of {origin}: {error}") from None
        values[option.name] = not converted if is_denial else converted
    return Table(origin, values)


def _spellings() -> dict[str, tuple[Option, bool]]:
    """The option that each key names, and whether the key denies it, as `no-fold` does. A flag's name is a key too."""
    spellings = {}
    for option in recipe_options().values():
        flag = option.flag.removeprefix("--")
        spellings[flag] = (option, False)
        if option.can_be_denied:
            spellings[f"no-{flag}"] = (option, True)
    for option in recipe_options().values():
        spellings[key_of(option.name)] = (option, False)
    return spellings


def _read_value(option: Option, value: object, folder: Path) -> object:
    if option.name in options_of(SettingOptions):  # `settings` checks these, from whichever source.
        return str(value) if isinstance(value, Decimal) else value
    return toml_values.anchor(option, toml_values.convert(option, value), folder)
