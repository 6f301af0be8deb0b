"""jaxship retarget"""

from typing import Any

import click

import jaxship
from jaxship_cli import options, output, recipes
from jaxship_versions.options import RetargetOptions


@click.command("retarget", short_help="Rewrite an existing model for another target.")
@click.argument("path", type=recipes.BASE)
@options.base
@options.flags_of(RetargetOptions)
@options.json_flag
def command(as_json: bool, **keywords: Any) -> None:
    """Publish a copy of the SavedModel, jax.export file or StableHLO at PATH that the target can run.

    It needs no source code, and the original is not changed.
    The copy keeps its disabled checks unless you give others.
    """
    output.print_export(jaxship.retarget(**keywords), as_json)
