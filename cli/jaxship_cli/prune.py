"""jaxship prune"""

from collections.abc import Sequence
from typing import Any

import click

from jaxship_cli import options, output, recipes


@click.command("prune", short_help="Remove old versions.")
@click.argument("base", type=recipes.BASE)
@click.option("--keep", default=3, metavar="N", show_default=True, help="Keep this many of the newest good versions.")
@click.option(
    "--spare", multiple=True, type=int, metavar="VERSION", help="Keep this one too, such as a labelled one; repeatable."
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@options.json_flag
def command(base: str, keep: int, spare: Sequence[int], yes: bool, as_json: bool) -> None:
    """Remove the old versions of BASE, after asking. A good version is always kept."""
    from jaxship.release.pruning import prune

    def confirm(versions: Sequence[Any]) -> bool:
        question = (
            f"remove version {', '.join(str(version.number) for version in versions)} of {output.printable(base)}?"
        )
        return yes or click.confirm(question, abort=True, err=True)

    removed = [version.number for version in prune(base, keep, spare, confirm)]
    if as_json:
        output.print_json({"removed": removed})
    else:
        output.say(f"removed version {', '.join(map(str, removed))}" if removed else "nothing to remove")
