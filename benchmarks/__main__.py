"""Run parts of the benchmark, and print or publish their tables: python -m benchmarks --help

A part is a function that takes a `measure.Setup` and returns its generated sections of docs/performance.md, as text by
name. To add one, give it a row in `PARTS`.
"""

import os
import pkgutil
import sys
import tempfile
from pathlib import Path

import click
import jax

from benchmarks import measure, models, report
from jaxship.runtime.process import DEVICES
from tools import docs, plain_errors

PARTS = {
    "machine": "benchmarks.report:machine",
    "export": "benchmarks.report:export",
    "serve": "benchmarks.report:serve",
    "onnx": "benchmarks.onnx_runtime:sections",
    "scans": "benchmarks.scans:sections",
    "sizes": "benchmarks.sizes:sections",
    "soak": "benchmarks.soak:sections",
    "traffic": "benchmarks.report:under_load",
    "startup": "benchmarks.startup:sections",
    "text": "benchmarks.text:sections",
    "ranker": "benchmarks.ranker:sections",
    "narrow": "benchmarks.report:narrowed",
    "other": "benchmarks.report:other",
}
_PAGE = "performance.md"


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--model", "names", multiple=True, type=click.Choice(models.NAMES), help="Only this model.")
@click.option(
    "--target",
    "targets",
    multiple=True,
    default=["tf-2.18", "tf-2.20", "tf-2.22"],
    show_default=True,
    help="The middle ones only for MiniLM.",
)
@click.option("--rounds", default=3, show_default=True, help="Exports per exporter; the best counts.")
@click.option("--seconds", default=1.5, show_default=True, help="Warm requests per exporter and batch size.")
@click.option("--write-docs", is_flag=True, help="Put each part's tables, and the chart, into docs/performance.md.")
@click.option(
    "--peer-python", "pythons", multiple=True, help="Another environment, to try the peers under its JAX too."
)
@click.option("--device", type=click.Choice(DEVICES), default="cpu", help="Where the models are served.")
@click.option("--tensorflow", help="For one target: an installed TensorFlow.")
def main(
    parts: list[str],
    names: list[str],
    targets: list[str],
    rounds: int,
    seconds: float,
    write_docs: bool,
    pythons: list[str],
    device: str,
    tensorflow: str | None,
) -> None:
    """Run the parts that are named, or else all of them."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    if write_docs and device != "cpu":
        raise click.UsageError("--write-docs is for the CPU")
    for part in parts or PARTS:
        with plain_errors(), tempfile.TemporaryDirectory(prefix="jaxship-benchmark-") as folder:
            setup = measure.Setup(
                Path(folder), (sys.executable, *pythons), device, tensorflow, targets, names, rounds, seconds
            )
            sections = pkgutil.resolve_name(PARTS[part])(setup)
        for name, section in sections.items():
            click.echo(f"{section}\n")
            if write_docs:
                docs.fill(_PAGE, name, section)
        if write_docs:
            (docs.DOCS / "performance.svg").write_text(report.chart((docs.DOCS / _PAGE).read_text()))


if __name__ == "__main__":
    main()
