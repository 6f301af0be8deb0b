"""jaxship versions"""

import shlex

import click

from jaxship_cli import options, output, recipes


@click.command("versions", short_help="List the versions in a base folder.")
@click.argument("base", type=recipes.BASE)
@options.hashes
@options.json_flag
def command(base: str, hashes: bool, as_json: bool) -> None:
    """List the numbered versions of BASE, and whether each is whole. Exits 1 if the newest is not."""
    from jaxship.release.versions import list_versions

    versions = list_versions(base, hashes=hashes)
    listed = [version.to_json() for version in versions]
    if not as_json:
        rows = []
        for version in versions:
            state = f"broken: {version.problem}" if version.problem else "good"
            rows.append([version.number, version.target or "-", output.size(version.bytes), state])
        output.print_table(["version", "target", "size", "state"], rows)
    if not versions[-1].problem:
        if as_json:
            output.print_json(listed)
        return

    error = "the newest version is broken, so a server would not restart"
    fix = f"jaxship rollback {shlex.quote(base)}"
    if as_json:
        output.print_json({"versions": listed, **output.failure(error, "broken_model", fix=fix)})
    click.echo(f"error: {error}\n  fix: {output.printable(fix)}", err=True)
    raise SystemExit(1)
