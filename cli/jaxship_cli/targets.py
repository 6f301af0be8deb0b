"""jaxship targets"""

import click

from jaxship_cli import options, output
from jaxship_versions.targets import DEFAULT_TARGET, all_targets


@click.command("targets", short_help="List the TensorFlow releases that can be named.")
@options.json_flag
def command(as_json: bool) -> None:
    """List the targets, as measured in each real release. What a target lacks is rewritten at export."""
    if as_json:
        output.print_json([target.to_json() | {"default": target.name == DEFAULT_TARGET} for target in all_targets()])
        return
    rows = []
    for t in all_targets():
        versions, gpu = f"{t.serialization_versions[0]} to {t.highest_version}", "yes" if t.serving_gpu else "no"
        rows.append([t.name, t.release, versions, t.bytecode_version, gpu, "default" * (t.name == DEFAULT_TARGET)])
    output.print_table(["target", "measured on", "serialization versions", "stablehlo", "gpu serving", ""], rows)
