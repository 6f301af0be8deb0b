"""jaxship check"""

from collections.abc import Sequence

import click

import jaxship
from jaxship_cli import options, output, recipes
from jaxship_versions import settings


@click.command("check", short_help="Say whether a target can run a model as it stands.")
@click.argument("path", type=recipes.SOURCE)
@options.target("The release that will run the model.  [default: the target setting]")
@options.shared("platforms", help="A platform that you will serve on.", default_text="all of the model's")
@options.json_flag
def command(path: str, target: str | None, platforms: Sequence[str] | None, as_json: bool) -> None:
    """Judge the SavedModel, jax.export file or StableHLO at PATH, without TensorFlow. Exits 0 or 1."""
    recipe = recipes.named_by(path)
    if recipe is not None:
        target = settings.resolve(target=target, recipe=recipe).target.name
    verdict = jaxship.check(recipes.base_of(path), target=target, platforms=platforms or ())
    if as_json:
        report = verdict.to_json()
        if verdict.problems:
            first = verdict.problems[0]
            report |= output.failure(verdict, first.kind, first.location, first.fix)
        output.print_json(report)
    else:
        output.say(verdict)
    raise SystemExit(0 if verdict.ok else 1)
