"""Recipes: what `export` runs with, once flags are laid over a model's table and that over the shared one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxship_versions import project, toml_values
from jaxship_versions.declarations import DENIAL_PREFIX, options_of
from jaxship_versions.errors import UsageError
from jaxship_versions.options import SettingOptions
from jaxship_versions.project import OUTPUT, Project, Table


@dataclass(frozen=True)
class Recipe:
    """The options of one export, but for the settings, which `settings.resolve` finds in the environment too."""

    name: str | None
    """None for an export that names its source itself. The shared table applies to that too."""
    folder: Path
    """Where the export runs: beside the `pyproject.toml` if it has a name, or else in the working directory."""
    values: Mapping[str, Any]
    """By name, the options that a flag or a table gave."""
    origins: Mapping[str, str]
    """Where each of those came from, in words for the user."""

    def keywords(self, record: type) -> dict[str, Any]:
        """Those of the values that are options of `record`."""
        return {name: self.values[name] for name in options_of(record) if name in self.values}


def resolve(name: str | None, flags: Mapping[str, Any]) -> Recipe:
    """The recipe of this name, or the shared table alone, under the `flags` that were given."""
    found = project.find()
    folder = Path.cwd()
    tables = []
    if found is not None:
        tables = found.tables(name)
    elif name is not None:
        raise UsageError(f"there is no recipe {name!r}: no pyproject.toml here or above has a [tool.jaxship] table")
    if found is not None and name is not None:
        folder = found.file.parent
        if OUTPUT.name not in flags:
            _require_own_output(found, name)

    options = project.recipe_options()
    flag_tables = []
    for option_name, value in flags.items():
        option = options[option_name]
        if folder != Path.cwd():
            value = toml_values.anchor(option, value, Path.cwd())
        flag_tables.append(Table(option.flag, {option_name: value}))
    values, origins = _merge([flag_tables, *([table] for table in tables)])
    return Recipe(name, folder, values, origins)


def output_of(name: str) -> str:
    """The base folder, or URL, that a recipe exports to. A folder is relative to the working directory if below it."""
    output: str | None = resolve(name, {}).values.get(OUTPUT.name)
    if output is None:
        raise UsageError(f"recipe {name!r} has no output", fix=f'add output = "models/{name}" to its table')
    return output.removeprefix(os.path.join(Path.cwd(), ""))


def _require_own_output(found: Project, name: str) -> None:
    """Refuse a base folder that several recipes inherit, where each would be served as the other's next version."""
    heirs = [other for other, table in found.recipes.items() if OUTPUT.name not in table.values]
    if OUTPUT.name in found.shared.values and name in heirs and len(heirs) > 1:
        raise UsageError(
            f"the recipes {', '.join(heirs)} all take their output from {found.shared.origin}",
            fix="give each an output of its own, since a base folder holds the versions of one model",
        )


def _merge(ranks: Sequence[Sequence[Table]]) -> tuple[dict[str, Any], dict[str, str]]:
    """The values that win, and their origins. The tables of the first rank beat those of the second, and so on."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for tables in reversed(ranks):
        for table in tables:
            for overruled in _opposites(table):
                values.pop(overruled, None)
                origins.pop(overruled, None)
        for table in tables:
            for name, value in table.values.items():
                if name in options_of(SettingOptions):
                    continue
                if _amends(name, value, values.get(name)):
                    values[name] = {**values[name], **value}
                    origins[name] = f"{table.origin}, over {origins[name]}"
                else:
                    values[name] = value
                    origins[name] = table.origin
    return values, origins


def _opposites(table: Table) -> list[str]:
    """The options that a table's own contradict, as `no_buckets` and `buckets` do each other."""
    opposites = []
    for name, value in table.values.items():
        if not name.startswith(DENIAL_PREFIX):
            opposites.append(DENIAL_PREFIX + name)
        elif value:
            opposites.append(name.removeprefix(DENIAL_PREFIX))
    return opposites


def _amends(name: str, new: object, old: object) -> bool:
    """Whether a mapping changes some entries of a weaker one, and keeps the others. An empty one clears it."""
    if not isinstance(new, Mapping) or not isinstance(old, Mapping) or not new:
        return False
    if name == "inputs":  # As with a Model's inputs: naming some changes those, and any other list replaces them all.
        return set(new) < set(old)
    return not set(old) <= set(new)
