"""Add the goldens that are missing: python -m tools.golden. One that exists is never touched.

Each is a version folder whose probes hold its inputs and JAX's outputs.
"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas, sparse

import jaxship
from jaxship.formats.reader import SavedModel
from jaxship.hlo import rewrites
from jaxship.hlo.stablehlo import Module
from jaxship_versions import serialization
from jaxship_versions.targets import Capability, all_targets, oldest_target
from tools.probe import measure, programs
from tools.probe.programs import Program

GOLDEN = Path(__file__).parent.parent / "golden"
_WEIGHTS = {"w": np.arange(12, dtype=np.float32).reshape(3, 4) / 7, "steps": np.int32(3)}
_SQUARE = ("f32[b,3,3]",)


def _network(params: Any, x: Any) -> Any:
    return {"y": jax.nn.gelu(x @ params["w"].T, approximate=False), "count": params["steps"] * x.shape[0]}


def _printing(x: Any) -> Any:
    jax.debug.print("", ordered=True)
    return x + 1


def _doubling_kernel(x_ref: Any, out_ref: Any) -> None:
    out_ref[...] = 2 * x_ref[...]


def _whole_products(x: Any) -> Any:
    whole = jnp.round(x * 4)  # Exact in every precision.
    return [lax.dot(whole, whole.T, precision=name) for name in ("F32_F32_F32", "BF16_BF16_F32", "BF16_BF16_F32_X3")]


def _attention(x: Any) -> Any:
    """Equal keys, and values that are exact in bfloat16."""
    ones, values = jnp.ones(x.shape, jnp.bfloat16), jnp.round(4 * x).astype(jnp.bfloat16)
    return jax.nn.dot_product_attention(ones, ones, values, implementation="cudnn")


def _positive(a: Any) -> Any:
    return a @ a.mT + jnp.eye(3)


_NEEDING = programs.CAPABILITIES
REWRITES = {
    "remove_effect_tokens": Program(_printing),
    "drop_debug_callbacks": Program(_printing),
    "remove_sharding": _NEEDING[Capability.SHARDY],
    "remove_placement": Program(
        lambda x: jax.device_put(jax.device_put(x, jax.memory.Space.Host), jax.memory.Space.Device) + 1
    ),
    "inline_composites": Program(lax.composite(lambda y: y * 2, "example.twice")),
    "drop_result_accuracy": _NEEDING[Capability.RESULT_ACCURACY],
    "bitcast_by_shifts": Program(lambda x: x.view(jnp.uint8)[:, ::-1].view(jnp.int32)),
    "expand_tan": _NEEDING[Capability.TAN],
    "expand_dot_algorithms": Program(_whole_products),
    "cast_dot_algorithms": Program(_whole_products),
    "widen_integer_products": _NEEDING[Capability.NARROW_INTEGER_PRODUCT],
    "convolve_integers_as_floats": _NEEDING[Capability.INTEGER_CONVOLUTION],
    "portable_attention": Program(_attention, ("f32[b,4,2,8]",)),
    "expand_batching_dimensions": Program(
        lambda x: (jnp.take_along_axis(x, x.argmax(1)[:, None], 1), jax.vmap(lambda r: r.at[r.argmin()].add(1))(x))
    ),
    "drop_optimization_barriers": _NEEDING[Capability.DYNAMIC_OPTIMIZATION_BARRIER],
    "keep_float8_rounding": _NEEDING[Capability.FLOAT8_ROUNDING],
    "widen_by_bits": _NEEDING[Capability.WIDENED_RESULTS],
    "narrow_platform_index": _NEEDING[Capability.WIDE_PLATFORM_INDEX],
    "unmark_global_constants": Program(jnp.negative),
    "interpret_pallas": Program(
        lambda x: pallas.pallas_call(_doubling_kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x), ("f32[8]",)
    ),
    "portable_cholesky": Program(lambda a: jnp.linalg.cholesky(_positive(a)), _SQUARE),
    "portable_triangular_solve": Program(lambda a: jax.scipy.linalg.solve_triangular(_positive(a), a), _SQUARE),
    "portable_lu": Program(lax.linalg.lu, _SQUARE),
    "portable_qr": Program(jnp.linalg.qr, _SQUARE),
    "portable_eigh": Program(lambda a: jnp.linalg.eigvalsh(_positive(a)), _SQUARE),
    "portable_hessenberg": Program(lax.linalg.hessenberg, _SQUARE),
    "portable_eig": Program(lambda a: jnp.sort(jnp.abs(jnp.linalg.eigvals(a))), _SQUARE),
    "portable_fft": Program(lambda x: jnp.abs(jnp.fft.rfft(x)), ("f32[n]",), ("n <= 100",)),
    "gather_shards": Program(jax.pmap(lambda x: x - lax.pmean(x, "i"), "i"), ("f32[4,3]",)),
    "portable_svd": Program(jnp.linalg.svdvals, _SQUARE),
    "portable_tridiagonal_solve": Program(
        lambda a: lax.linalg.tridiagonal_solve(a[:, 0].at[:, 0].set(0), a[:, 1] + 5, a[:, 2].at[:, 2].set(0), a),
        _SQUARE,
    ),
    "portable_threefry": Program(lambda x: x + jax.random.uniform(jax.random.key(0), x.shape)),
    "portable_gamma": Program(lambda x: lax.lgamma(x * x + 3)),
    "propagate_nan": Program(lambda x: (jnp.maximum(x, jnp.log(x)), jnp.log(x).min(1))),
    "portable_empty": Program(lambda x: lax.empty((3,), x.dtype).at[:].set(x), ("f32[3]",)),
    "portable_ragged_dot": Program(lambda x, w: lax.ragged_dot(x, w, jnp.array([1, 2])), ("f32[3,4]", "f32[2,4,2]")),
    "portable_sparse": Program(lambda x: sparse.BCSR.fromdense(x, nse=12) @ x.T, ("f32[3,4]",)),
}


def _export(model: jaxship.Model, base: Path, verify: bool = True, **options: Any) -> None:
    jaxship.export(model, base, verify=verify, **options)


def _bare(name: str, base: Path) -> None:
    target = oldest_target(lambda candidate: name in candidate.custom_calls["cpu"])
    assert target
    measure.write(programs.CUSTOM_CALLS[name], base / "1", target.bytecode_version, target.highest_version)


def _retargeted(name: str, base: Path, verify: bool = True) -> None:
    _bare(name, base / "source")
    jaxship.retarget(base / "source", base, target=all_targets()[0].name, verify=verify)


def _oldest_needing(rewrite: str) -> str:
    lacked = [step.unless for step in rewrites.REWRITES if step.name == rewrite and isinstance(step.unless, Capability)]
    return next(t.name for t in all_targets() if not lacked or not all(t.can(lacked[0], on) for on in ("cpu", "cuda")))


def recipes() -> dict[str, Callable[..., None]]:
    network = jaxship.Model(_network, _WEIGHTS, {"x": "f32[b,4]"}, ["b <= 64"])
    table: dict[str, Callable[..., None]] = {
        "rewrites/fold_weights": functools.partial(_export, network, target=all_targets()[0].name),
        "rewrites/fused_attention": functools.partial(
            _export, jaxship.Model(_attention, inputs={"x": "f32[b,4,2,8]"}), attention="fused"
        ),
        "rewrites/decompose_chlo": functools.partial(_retargeted, "mhlo.erf"),
        "rewrites/drop_shape_assertions": functools.partial(
            _export, network, serialization_version=6, disabled_checks="shape_assertions"
        ),
    }
    for version in serialization.VERSIONS:
        checks = (
            "none"
            if serialization.allows(version.number, serialization.Feature.SHAPE_ASSERTIONS)
            else "shape_assertions"
        )
        table[f"versions/{version.number}"] = functools.partial(
            _export, network, serialization_version=version.number, disabled_checks=checks
        )
    for name, program in REWRITES.items():
        model = jaxship.Model(program.fn, None, program.named_inputs, program.constraints)
        table[f"rewrites/{name}"] = functools.partial(_export, model, target=_oldest_needing(name), x64=program.x64)
    for name in {name for target in all_targets() for name in target.custom_calls["cpu"]}:
        table[f"custom_calls/{name}"] = functools.partial(_bare, name)
    return table


def main() -> None:
    for name, make in recipes().items():
        folder = GOLDEN / name / "1"
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=GOLDEN) as scratch:
                make(Path(scratch))
                folder.parent.mkdir(parents=True)
                Path(scratch, "1").rename(folder)
            print(f"added {name}")
        readable = folder.parent / "module.mlir"
        if folder.parent.name in [step.name for step in rewrites.REWRITES] and not readable.exists():
            readable.write_text(Module.from_bytecode(SavedModel(folder).call_modules()[0][1].attr["module"].s).text())


if __name__ == "__main__":
    main()
