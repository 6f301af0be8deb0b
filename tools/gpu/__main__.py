"""Conformance, the GPU's rewrites and latency beside jax2tf, as JSON: python -m tools.gpu --help"""

import contextlib
import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import jax

from benchmarks import linalg
from jaxship.runtime.process import DEVICES, Runtime
from jaxship_versions.targets import DEFAULT_TARGET, find_target
from tools import plain_errors
from tools.conformance import for_gpus
from tools.gpu import parts, switches
from tools.gpu.bundle import Bundle


@click.command()
@click.option("--target", default=DEFAULT_TARGET, show_default=True)
@click.option("--tensorflow", help="An installed TensorFlow, instead of fetching one.")
@click.option("--export-to", type=Path, help="Only export, into this new folder. Run it with: python FOLDER --help")
@click.option("--random-weights", is_flag=True, help="Of the real shapes, instead of downloading the models.")
@click.option("--sample", default=120, show_default=True, help="How many conformance cases.")
@click.option("--seconds", default=900, show_default=True, help="How long to run. The rest is reported as not run.")
@click.option("--seed", default=0, show_default=True)
@click.option("--model", "names", multiple=True, type=click.Choice([*parts.SIZES, "none"]), default=list(parts.SIZES))
@click.option(
    "--device", type=click.Choice(DEVICES), default="gpu", help="The CPU only tries the command, at small sizes."
)
def main(
    target: str,
    tensorflow: str | None,
    export_to: Path | None,
    random_weights: bool,
    sample: int,
    seconds: int,
    seed: int,
    names: list[str],
    device: str,
) -> None:
    """Exits 1 if anything failed late or gave a wrong answer."""
    jax.config.update("jax_platforms", "cpu")
    logging.getLogger("jaxship").setLevel(logging.ERROR)
    if export_to and export_to.exists():
        raise click.UsageError(f"{export_to} exists")
    with plain_errors(), tempfile.TemporaryDirectory(prefix="jaxship-gpu-") as scratch:
        if not export_to:
            with Runtime.of(target, tensorflow, device=device).start() as process:
                _, package = process.version, process.runtime.libraries()[0].parent
        started, large = time.monotonic(), device == "gpu"
        bundle = Bundle((export_to or Path(scratch, "bundle")).absolute(), find_target(target), device)
        with contextlib.redirect_stdout(sys.stderr):
            names = [name for name in names if name != "none"]
            latency = {}
            for name in names:
                latency.update(parts.latency(name, bundle, Path(scratch), random_weights=random_weights))
            plan = {
                "rewrites": dict(parts.checks(for_gpus.cases(), bundle)),
                "conformance": dict(parts.checks(parts.sample(sample, seed), bundle)),
                "kernels": dict(
                    [*parts.algorithms(bundle, 4096 if large else 64), *parts.attention(bundle, 2048 if large else 64)]
                ),
                "latency": latency,
                "passes": dict(switches.rows(names, bundle, Path(scratch), random_weights=random_weights)),
                "linalg": dict(parts.factorizations(bundle, linalg.SHAPES[::-1] if large else [(2, 8, 8)])),
            }
        spent = round(time.monotonic() - started)
        bundle.finish(plan, jax=jax.__version__, random_weights=random_weights, seed=seed, export_seconds=spent)
        if not export_to:
            command = [sys.executable, str(bundle.folder), f"--tensorflow={package}", f"--seconds={seconds}"]
            sys.exit(subprocess.call(command))


if __name__ == "__main__":
    main()
