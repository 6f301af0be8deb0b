"""jaxship diff"""

from typing import Any

import click

import jaxship
from jaxship_cli import options, output, recipes


@click.command("diff", short_help="Compare two versions; exit 1 if clients would break.")
@click.argument("old", type=recipes.BASE)
@click.argument("new", type=recipes.BASE)
@click.option(
    "--run/--no-run", default=True, help="Measure how far the outputs drift, in real TensorFlow.  [default: run]"
)
@options.tensorflow
@options.json_flag
@options.device
@options.shared(
    "max_drift",
    help="Exit 1 if an output moves by more than R: for floats the largest change, and for the rest the share that "
    "changed.",
)
def command(as_json: bool, **keywords: Any) -> None:
    """Report the changes of signature, stamp, weights and outputs from OLD to NEW.

    Exits 1 if a request that OLD takes could fail on NEW, or get a response of another form.
    """
    difference = jaxship.diff(**keywords)
    failure = _failure(difference)
    if as_json:
        output.print_json(difference.to_json() | failure)
    else:
        _print(difference)
    raise SystemExit(1 if failure else 0)


def _failure(difference: "jaxship.Difference") -> dict[str, object]:
    """The keys that mark the report as a failure, or none if the new version is fit to publish."""
    if difference.breaking:
        return output.failure("existing clients would break", "breaking")
    if difference.excess:
        return output.failure(difference.excess, "drift")
    return {}


def _print(difference: "jaxship.Difference") -> None:
    rows = []
    for change in difference.changes:
        rows.append([change.subject, "breaking" if change.breaking else "", change.description])
    for name, error in difference.drift.items():
        rows.append(["drift", "", f"{name!r}: at most {error:.1e}, on the {difference.device}"])
    if rows:
        output.print_table(["what", "", "change"], rows)
    if difference.breaking:
        output.say("existing clients would break")
    elif difference.changes:
        output.say("existing clients keep working")
    else:
        output.say("no changes")
    if difference.excess:
        output.say(difference.excess)
