"""jaxship export"""

import atexit
import contextlib
import gc
import os
import sys
from typing import Any

import click

import jaxship
from jaxship_cli import options, output
from jaxship_cli import recipes as recipe_names
from jaxship_versions import recipes, settings
from jaxship_versions.declarations import options_of
from jaxship_versions.errors import UsageError
from jaxship_versions.options import ExportOptions, ModelOptions, SettingOptions

# Importing JAX and tracing make millions of lasting objects, which the collector would scan again and again.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


@click.command("export", short_help="Write a JAX function as the next version of a SavedModel.")
@click.argument("source", type=recipe_names.SOURCE, metavar="RECIPE|SOURCE")
@options.output(
    "output", "BASE", "The folder, or object store URL, of the numbered versions.  [default: the recipe's]", False
)
@options.flags_of(ModelOptions, deniable=True)
@options.flags_of(ExportOptions, deniable=True)
@options.json_flag
def command(source: str, as_json: bool, **flags: Any) -> None:
    """Export a model for a TensorFlow release, or refuse and say why.

    RECIPE names a table [tool.jaxship.models.RECIPE] in pyproject.toml. It holds source, output and any of these flags,
    and a flag that you give beats it.

    SOURCE is file.py:name or package.module:name, for a function or a jaxship.Model. name() calls a factory. It may
    also be a serialized jax.export file. The function is called as fn(params, *inputs), or as fn(*inputs) without
    --params.

    \b
    jaxship export ranker
    jaxship export model.py:apply -o models/m --params w.safetensors --input 'x=f32[b,128]' --verify
    """
    recipe = recipes.resolve(recipe_names.named_as_source(source), recipe_names.given(flags))
    if recipe.name is not None:
        source = _required(recipe, "source", 'add source = "model.py:apply" to its table')
    base = _required(recipe, "output", "give -o BASE, or set output in pyproject.toml")

    # The options are checked here too, so that a typo does not wait for JAX to load.
    model_options = ModelOptions(**recipe.keywords(ModelOptions))
    export_options = ExportOptions(**recipe.keywords(ExportOptions))
    setting_flags = {name: flags[name] for name in options_of(SettingOptions)}
    settings.resolve(**setting_flags, recipe=recipe.name)

    _prepare_for_jax()
    # What the user's code prints is not our result.
    with contextlib.redirect_stdout(sys.stderr), contextlib.chdir(recipe.folder):
        model = _load(source, model_options, x64=export_options.x64)
        if recipe.name is not None:
            setting_flags = _settings_of(recipe.name, setting_flags)
        result = jaxship.export(model, base, **recipe.keywords(ExportOptions), **setting_flags)
    output.print_export(result, as_json)


def _required(recipe: recipes.Recipe, key: str, fix: str) -> str:
    if key not in recipe.values:
        subject = "the export" if recipe.name is None else f"recipe {recipe.name!r}"
        raise UsageError(f"{subject} has no {key}", fix=fix)
    return str(recipe.values[key])


def _settings_of(recipe: str, flags: dict[str, Any]) -> dict[str, Any]:
    """A recipe's settings as keywords. The user's code must have run, since it may set JAX's version flags."""
    from jaxship.pipeline.compiling import resolve_settings

    resolved = resolve_settings(**flags, recipe=recipe)
    return {"target": resolved.target.name, **resolved.stamp.to_json()}


def _prepare_for_jax() -> None:
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes most of a GPU, from TensorFlow.


def _load(source: str, described: ModelOptions, *, x64: bool) -> "jaxship.Model":
    from jaxship.api.source import load_model

    params = None
    if described.params is not None:
        params = jaxship.load_params(described.params)
    return load_model(
        source,
        params,
        inputs=described.inputs or {},
        constraints=described.constraints,
        defaults=described.defaults or {},
        aliases=described.aliases or {},
        x64=x64,
    )
