"""Running a program, with no rewrite, in a real release."""

import dataclasses
import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxship.core.compare import compare
from jaxship.core.names import DEFAULT_SIGNATURE
from jaxship.core.specs import TensorSpec
from jaxship.formats import call_module, layout, records
from jaxship.formats.meta_graph import MetaGraph
from jaxship.formats.reader import SavedModel
from jaxship.formats.storage.folder import Folder
from jaxship.jax_compat import mlir
from jaxship.runtime.process import Runtime, RuntimeFailure, TensorFlow
from jaxship_versions.stamp import Stamp
from tools.probe.programs import Program

_ANY_GRAPH_VERSION = 1000
_SLOWER = 1.15
_LAYERS = 32
_WIDTH = 2048


def failure(program: Program, runtime: TensorFlow, bytecode_version: str, version: int) -> str | None:
    """Why the release does not give JAX's answer, or None if it does."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            write(program, Path(folder), bytecode_version, version, gpu=bool(runtime.runtime.gpu))
        except (ValueError, RuntimeError) as error:
            return f"cannot be written: {str(error).splitlines()[0]}"
        model = SavedModel(folder)
        (probe,) = model.records(layout.PROBES)
        try:
            with runtime.load(model.folder) as session:
                actual = session.call(model.meta.signature_def[probe.signature], probe.inputs)
        except RuntimeFailure as error:
            return str(error)
    return compare(actual, probe.outputs, None).mismatch


def transposes_matrices(runtime: TensorFlow, bytecode_version: str, version: int) -> bool:
    """Whether products with an [out, in] matrix are slower than with an [in, out] one. No result shows it."""
    seconds = []
    for formula in ("bi,oi->bo", "bi,io->bo"):
        program = Program(functools.partial(jnp.einsum, formula), ("f32[8,2048]", "f32[2048,2048]"))
        with tempfile.TemporaryDirectory() as folder:
            write(program, Path(folder), bytecode_version, version)
            model = SavedModel(folder)
            (probe,) = model.records(layout.PROBES)
            with runtime.load(model.folder) as session:
                seconds.append(min(session.time(model.meta.signature_def[probe.signature], probe.inputs, 30)[1]))
    return seconds[0] > _SLOWER * seconds[1]


def starts_work_early(release: str, xla_flags: tuple[str, ...], bytecode_version: str, version: int) -> bool:
    """Whether a chain of products, each with a matrix of its own making, takes memory for most of those at once."""

    def chain(x: jax.Array, levels: jax.Array) -> jax.Array:
        for layer in range(_LAYERS):
            x = jnp.tanh(x @ jnp.sin(levels + layer))
        return x

    program = Program(chain, (f"f32[4,{_WIDTH}]", f"f32[{_WIDTH},{_WIDTH}]"))
    with tempfile.TemporaryDirectory() as folder, Runtime(release, xla_flags=xla_flags).start() as runtime:
        write(program, Path(folder), bytecode_version, version)
        model = SavedModel(folder)
        (probe,) = model.records(layout.PROBES)
        with runtime.load(model.folder) as session:
            before = _peak_bytes(runtime)
            session.call(model.meta.signature_def[probe.signature], probe.inputs)
            taken = _peak_bytes(runtime) - before
    matrix_bytes = 4 * _WIDTH**2
    return taken > matrix_bytes * _LAYERS / 2


def _peak_bytes(runtime: TensorFlow) -> int:
    status = Path(f"/proc/{runtime.child.process.pid}/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def has_persistent_cache(release: str, xla_flags: tuple[str, ...], bytecode_version: str, version: int) -> bool:
    """Whether two processes in turn give the right answer with one cache, and leave something in it."""
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            with Runtime(release, compilation_cache=Path(folder), xla_flags=xla_flags).start() as runtime:
                if failure(Program(jnp.sin), runtime, bytecode_version, version):
                    return False
        return any(Path(folder).iterdir())


def write(program: Program, path: Path, bytecode_version: str, version: int, *, gpu: bool = False) -> None:
    """A bare SavedModel of the program, with JAX's answer as its probe."""
    if gpu and program.platforms == ("cpu",):
        program = dataclasses.replace(program, platforms=("cuda",))
    with jax.enable_x64(program.x64):
        module, request, answer, results = program.lower()
    shardy = any(name.startswith("sdy.") for name in module.index)
    with mlir.diagnostics(module.context):
        bytecode = (
            mlir.serialize_with_shardy(module.mlir, bytecode_version)
            if shardy
            else module.to_bytecode(bytecode_version, keep_locations=program.keep_locations)
        )
    meta, name = MetaGraph(_ANY_GRAPH_VERSION), DEFAULT_SIGNATURE
    arguments = [meta.add_input(name, key, TensorSpec(x.dtype, x.shape)) for key, x in request.items()]
    stamp = Stamp(version, program.platforms if gpu else (*program.platforms[:-1], "cpu"), ())
    callee = call_module.define(meta.graph, bytecode, stamp, [x.dtype for x in request.values()], results)
    tensors = callee.call(meta.graph, name, arguments)
    if shardy:
        meta.graph.proto.library.function[0].node_def[0].attr["use_shardy_partitioner"].b = True
    for key, spec, tensor in zip(answer, results, tensors):
        meta.add_output(name, key, spec, tensor)
    Folder(path).write(layout.GRAPH, [meta.serialize()])
    Folder(path).write(layout.PROBES, records.encode([records.Probe(name, request, answer)]))
