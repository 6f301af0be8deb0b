"""Recipes on the command line: a name in place of a source, or of a base folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from jaxship_versions import project, recipes
from jaxship_versions.errors import UsageError, suggest


class _PathOrName(click.Path):
    """A path, for which a shell also completes the names of recipes."""

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        try:
            names = [name for name in _names() if incomplete and name.startswith(incomplete)]
        except UsageError:
            names = []
        return [CompletionItem(name) for name in names] or super().shell_complete(ctx, param, incomplete)


class _Base(_PathOrName):
    """A model's path. The command gets a recipe's output in place of its name."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return base_of(os.fspath(value))


SOURCE = _PathOrName(readable=False)
BASE = _Base(readable=False)


def base_of(word: str) -> str:
    """The path that a word stands for: a recipe's output for NAME, a version in it for NAME/N, or else itself."""
    name = named_by(word)
    if name is None:
        return word
    return recipes.output_of(name).rstrip("/") + word.removeprefix(name).rstrip("/")


def named_by(word: str) -> str | None:
    """The recipe that NAME or NAME/N stands for, or None if the word is a path."""
    name, _, version = word.rstrip("/").partition("/")
    if not project.is_recipe_name(name) or (version and not version.isdecimal()):
        return None
    is_a_model = _holds_a_model(Path(name))
    try:
        names = _names()
    except UsageError:
        if is_a_model:  # A fault in the project file does not stand in the way of, say, a rollback.
            return None
        raise

    if name not in names:
        hint = suggest(name, names)
        if hint and not os.path.lexists(name):
            raise UsageError(f"{name!r} is neither a path nor a recipe{hint}")
        return None
    output = recipes.output_of(name)
    if is_a_model and os.path.realpath(name) != os.path.realpath(output):
        raise UsageError(
            f"{name!r} is both a model in this folder and a recipe", fix=f"write ./{name}, or {output} for the recipe's"
        )
    return name


def named_as_source(word: str) -> str | None:
    """`word` if it is meant as a recipe's name, or None if it is a source."""
    if not project.is_recipe_name(word):
        return None
    names = _names()
    if word in names:
        return word
    if names and not os.path.isfile(word) and not word.lower().endswith(".py"):
        return word  # It is no source either, and the error will list the recipes.
    return None


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the current command's flags that the user typed."""
    context = click.get_current_context()
    typed = {}
    for name, value in flags.items():
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            typed[name] = value
    return typed


def _names() -> list[str]:
    found = project.find()
    return list(found.recipes) if found else []


def _holds_a_model(path: Path) -> bool:
    """Whether a path is a file, a SavedModel or a base folder, unlike a Python package that shares a recipe's name."""
    if not os.path.isdir(path):
        return os.path.exists(path)
    return any(child.name.isdecimal() or child.name == "saved_model.pb" for child in path.iterdir())
