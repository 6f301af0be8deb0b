"""jaxship verify"""

from typing import Any

import click

import jaxship
from jaxship_cli import options, output, recipes


@click.command("verify", short_help="Replay a model's probes in real TensorFlow.")
@click.argument("path", type=recipes.BASE)
@options.target("A release to run in, or all; repeatable.  [default: the model's own]", "targets", multiple=True)
@options.tensorflow
@click.option(
    "--url", metavar="URL", help="Send the probes to a running server instead, such as http://localhost:8501."
)
@options.timeout
@options.json_flag
@options.device
def command(as_json: bool, **keywords: Any) -> None:
    """Run the model at PATH and compare with the answers that JAX gave when it was exported with --verify.

    PATH is a version folder, or a base folder for its newest version. Each release is fetched on first use. On the
    CPU every platform's branch runs, and on a GPU CUDA's.
    """
    verification = jaxship.verify(**keywords)
    if as_json:
        report = verification.to_json()
        if not verification.ok:
            reasons = [outcome.message for outcome in verification.outcomes if outcome.status in ("failed", "skipped")]
            report |= output.failure(reasons[0] if reasons else "nothing ran", "verification")
        output.print_json(report)
    else:
        output.print_verification(verification)
    raise SystemExit(0 if verification.ok else 1)
