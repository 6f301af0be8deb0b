"""Linear algebra and a tensor-parallel layer: python -m benchmarks.linalg"""

import functools
import logging
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click
import jax
import numpy as np

import jaxship
from benchmarks import measure
from jaxship.formats import SavedModel
from tools import docs
from tools.conformance import sharded
from tools.gpu.standalone import under_jax

SHAPES = (256, 16, 16), (128, 128), (512, 512)
FACTORIZATIONS = ("cholesky", "lu", "solve", "qr", "eigh", "svd")
_TURNS, _WIDTH, _DEVICES = 5, 768, 8


def matrix(name: str, shape: tuple[int, ...]) -> np.ndarray:
    a = np.random.default_rng(0).standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
    return a @ a.swapaxes(-1, -2) + np.eye(shape[-1], dtype=np.float32) if name in ("cholesky", "solve") else a


def model(name: str, shape: tuple[int, ...]) -> jaxship.Model:
    return jaxship.Model(functools.partial(under_jax.factored, name), inputs={"x": f"f32{list(shape)}"})


def factorizations(target: str, setup: measure.Setup, names: list[str]) -> Iterator[list[str]]:
    """Milliseconds in TensorFlow and in `jax.jit`, which calls LAPACK."""
    with setup.runtime(target).start() as process:
        for name in names:
            row = [name]
            for shape in SHAPES:
                x, own, ours, theirs = matrix(name, shape), jax.jit(model(name, shape).fn), [], []
                saved = SavedModel(jaxship.export(model(name, shape), setup.scratch / "linalg", target=target))
                with process.load(saved.folder) as session:
                    for _ in range(_TURNS):
                        ours += session.time(saved.meta.signature_def["serving_default"], {"x": x}, 3)[1]
                        time.sleep(0.05)  # Each side's threads spin for a while after their work.
                        for _ in range(3):
                            started = time.perf_counter()
                            jax.block_until_ready(own(x))
                            theirs.append(time.perf_counter() - started)
                        time.sleep(0.2)
                found, peer = 1000 * statistics.median(ours), 1000 * statistics.median(theirs)
                row.append(f"{found:.1f} ms, {found / peer:.1f}")
            yield row


def tensor_parallel(target: str, setup: measure.Setup) -> list[str]:
    """A feed-forward layer that is written for eight devices, beside the same layer written for one."""
    random, mesh = (
        np.random.default_rng(0),
        jax.sharding.AbstractMesh((_DEVICES,), ("i",), (jax.sharding.AxisType.Auto,)),
    )
    weights = [random.standard_normal(s, np.float32) for s in ((_WIDTH, 4 * _WIDTH), (4 * _WIDTH, _WIDTH))]
    forms, cells = (lambda w, x: sharded.tensor_parallel(mesh, x, *w), lambda w, x: jax.nn.gelu(x @ w[0]) @ w[1]), []
    saved = [
        SavedModel(jaxship.export(jaxship.Model(fn, weights, {"x": f"f32[b,{_WIDTH}]"}), setup.scratch, target=target))
        for fn in forms
    ]
    with setup.runtime(target).start() as process:
        calls = [(process.load(each.folder), each.meta.signature_def["serving_default"]) for each in saved]
        for rows in (1, 16, 128):
            request = {"x": np.ones((rows, _WIDTH), np.float32)}
            turns = [[min(s.time(signature, request, 5)[1]) for s, signature in calls] for _ in range(4 * _TURNS)]
            spread, plain = map(statistics.median, zip(*turns))
            cells.append(f"{1000 * spread:.1f} ms, {spread / plain:.2f}")
    return [target, *cells]


@click.command()
@click.option("--target", "targets", multiple=True, default=["tf-2.18", "tf-2.22"], show_default=True)
@click.option("--only", "names", multiple=True, type=click.Choice(FACTORIZATIONS), default=FACTORIZATIONS)
@click.option("--write-docs", is_flag=True, help="Put the tables into docs/performance.md.")
def main(targets: list[str], names: list[str], write_docs: bool) -> None:
    jax.config.update("jax_platforms", "cpu")
    logging.getLogger("jaxship").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="jaxship-benchmark-") as folder:
        setup = measure.Setup(Path(folder))
        rows = [[target, *row] for target in targets for row in factorizations(target, setup, names)]
        layers = [tensor_parallel(target, setup) for target in targets]
    tables = {
        "linalg": docs.table(["Target", "What", "256 of 16 x 16: ours, ratio", "128 x 128", "512 x 512"], rows),
        "sharded": docs.table(["Target", "1 row: ours, ratio", "16 rows", "128 rows"], layers),
    }
    for name, table in tables.items():
        click.echo(f"{table}\n")
        if write_docs:
            docs.fill("performance.md", name, table)


if __name__ == "__main__":
    main()
