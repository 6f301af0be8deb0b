"""jaxship rollback"""

import click

from jaxship_cli import options, output, recipes


@click.command("rollback", short_help="Serve an earlier version again.")
@click.argument("base", type=recipes.BASE)
@click.option(
    "--to",
    type=int,
    metavar="N",
    help="[default: the good version before the newest, unless it may have been rolled back from]",
)
@options.json_flag
def command(base: str, to: int | None, as_json: bool) -> None:
    """Publish an earlier version of BASE again, under the next number. Nothing is removed."""
    from jaxship.release.rollback import rollback

    version, number = rollback(base, to)
    if as_json:
        output.print_json({"restored": version.number, "model_version": number})
    else:
        output.say(f"version {version.number} is now also version {number}, the newest")
