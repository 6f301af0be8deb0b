"""Regenerate the registry from the real releases: python -m tools.probe [--check] [--device gpu]"""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import click
import jax
from uv import find_uv_bin

import jaxship_versions
from jaxship.formats import wire_pb2 as wire
from jaxship.runtime import install
from jaxship.runtime.process import DEVICES, Runtime
from jaxship_versions import serialization
from jaxship_versions.stamp import PLATFORMS
from jaxship_versions.targets import Target, all_targets, find_target, version_tuple
from tools import plain_errors
from tools.probe import batching, flags, linked, programs
from tools.probe.measure import failure, has_persistent_cache, starts_work_early, transposes_matrices

# Each release's wheel, and whether the TF Serving built on it links XLA for the GPU, by its model_servers/BUILD.
RELEASES = {
    "2.14.1": False,
    "2.15.1": False,
    "2.16.2": False,
    "2.17.1": False,
    "2.18.1": True,
    "2.19.1": True,
    "2.20.0": True,
    "2.21.0": True,
    "2.22.0": True,
}
REGISTRY = Path(jaxship_versions.__file__).parent
_ASK_STABLEHLO = """
import ctypes, os, sys
for library in sys.argv[1:]:
    ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
sys.path.insert(0, os.path.join(os.path.dirname(library), "compiler/mlir/stablehlo"))
import stablehlo_extension
print(stablehlo_extension.get_current_version())
"""


def stablehlo_version(release: str) -> str:
    """Only the wheel's Python extension tells, so this needs the Python that the wheel is for."""
    command = [find_uv_bin(), "run", "--no-project", "--python", install.WHEEL_PYTHON, "python", "-c", _ASK_STABLEHLO]
    return subprocess.run(
        [*command, *install.libraries(release)], check=True, capture_output=True, text=True
    ).stdout.strip()


def attention_fields(release: str) -> list[str]:
    """From the header that the wheel ships for XLA's own message."""
    header, *_ = install.libraries(release)[0].parent.glob("include/**/xla/service/gpu/backend_configs.pb.h")
    message = re.search(r"(?ms)^class (\w+ )*CudnnfMHABackendConfig final.*?^};", header.read_text())
    names = re.findall(r"\bk(\w+)FieldNumber =", message[0]) if message else []
    return sorted(re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower() for name in names)


def on_the_gpu(target: Target, tensorflow: str | None) -> dict[str, Any]:
    """A target's entry in `gpu.json`."""
    capabilities = {}
    with Runtime(target.release, tensorflow, 120, "gpu").start() as runtime:
        _ = runtime.version  # An unusable GPU is an error, and not a lack of every capability.
        for name, program in sorted(programs.CAPABILITIES.items()):
            if reason := failure(program, runtime, target.bytecode_version, target.highest_version):
                print(f"{target.release}: no {name}: {reason[:200]}", file=sys.stderr)
            capabilities[name] = not reason
        return {"device": runtime.runtime.device_name, "capabilities": capabilities}


def measure(release: str) -> tuple[dict[str, Any], Any]:
    """A target's record, and its list of TensorFlow ops."""
    reported = stablehlo_version(release)
    bytecode = "{}.{}.0".format(*version_tuple(reported))
    cpu_flags, mappings = flags.for_the_cpu(release, bytecode)
    cuda_flags = flags.for_cuda(release, bytecode) if RELEASES[release] else ()
    with Runtime(release, timeout=60, xla_flags=cpu_flags).start() as runtime:
        op_list, versions = runtime.request({"do": "describe"})[1]
        ops = wire.OpList.FromString(op_list)
        plain = programs.Program(lambda x: x + 1, ("f32[2]",))
        accepted = [v.number for v in serialization.VERSIONS if not failure(plain, runtime, bytecode, v.number)]

        def working(table: dict[str, programs.Program]) -> list[str]:
            reasons = {name: failure(program, runtime, bytecode, accepted[-1]) for name, program in table.items()}
            for name, reason in reasons.items():
                if reason:
                    print(f"{release}: no {name}: {reason[:200]}", file=sys.stderr)
            return sorted(name for name, reason in reasons.items() if not reason)

        calls, capabilities = working(programs.CUSTOM_CALLS), working(programs.CAPABILITIES)
        element_types = working(programs.ELEMENT_TYPES)
        transposes = transposes_matrices(runtime, bytecode, accepted[-1])
        safe_batching = batching.isolates_requests(runtime)
    record = {
        "name": "tf-{}.{}".format(*version_tuple(release)),
        "release": release,
        "serialization_versions": accepted,
        "stablehlo_version": reported,
        "bytecode_version": bytecode,
        "graph_def_version": wire.VersionDef.FromString(versions).producer,
        "op_attributes": sorted(attr.name for op in ops.op if op.name == "XlaCallModule" for attr in op.attr),
        "element_types": element_types,
        # Measured on the CPU. XLA expands these before it reaches any backend, except for a CPU's own kernels.
        "custom_calls": {p: [name for name in calls if p == "cpu" or not name.startswith("lapack")] for p in PLATFORMS},
        "capabilities": {"cpu": capabilities},
        "transposes_matrices": transposes,
        "starts_work_early": starts_work_early(release, cpu_flags, bytecode, accepted[-1]),
        "serving_gpu": RELEASES[release],
        "attention_fields": attention_fields(release),
        "persistent_cache": has_persistent_cache(release, cpu_flags, bytecode, accepted[-1]),
        "safe_batching": safe_batching,
        "xla_flags": {"cpu": cpu_flags, "cuda": cuda_flags},
        "mappings_per_shape": mappings,
        "op_wheels": linked.WHEELS[release],
    }
    return record, ops


def op_table(ops: Any) -> dict[str, dict[str, Any]]:
    """Each op's attributes: the default as hex, if there is one, and the allowed dtypes, if they are limited."""

    def attribute(attr: Any) -> dict[str, Any]:
        default = (
            {"default": attr.default_value.SerializeToString(deterministic=True).hex()}
            if attr.HasField("default_value")
            else {}
        )
        return default | (
            {"types": sorted(set(attr.allowed_values.list.type))} if attr.allowed_values.list.type else {}
        )

    return {op.name: {attr.name: attribute(attr) for attr in op.attr} for op in ops.op if not op.name.startswith("_")}


def _lines(rows: dict[str, Any]) -> str:
    return (
        "{\n"
        + ",\n".join(f"{json.dumps(k)}: {json.dumps(v, separators=(',', ':'))}" for k, v in sorted(rows.items()))
        + "\n}"
    )


def render(measured: list[tuple[dict[str, Any], Any]]) -> dict[str, str]:
    """Each target's ops are stored as what differs from the target before it; null is an op that went away."""
    records = ",\n".join(
        "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items()) + "\n}"
        for record, _ in measured
    )
    parts, previous = [], {}
    for record, ops in measured:
        table = op_table(ops)
        changed = {name: table.get(name) for name in {*table, *previous} if table.get(name) != previous.get(name)}
        parts.append(f"{json.dumps(record['name'])}: {_lines(changed)}")
        previous = table
    return {"targets.json": f"[\n{records}\n]\n", "tensorflow_ops.json": "{\n" + ",\n".join(parts) + "\n}\n"}


def render_linked() -> str:
    """The ops of each version of a package that some image links."""
    parts = []
    for package, version in linked.BUILT_FOR:
        parts.append(f'"{package}=={version}": {_lines(op_table(linked.ops(package, version)))}')
    return "{\n" + ",\n".join(parts) + "\n}\n"


@click.command()
@click.option("--check", is_flag=True, help="Write nothing, and exit 1 if the registry differs from the releases.")
@click.option("--device", type=click.Choice(DEVICES), default="cpu", help="On a GPU, it measures capabilities alone.")
@click.option("--target", "names", multiple=True, help="For a GPU. By default, all whose TF Serving can use one.")
@click.option("--tensorflow", help="For a GPU and one target: an installed TensorFlow.")
def main(check: bool, device: str, names: tuple[str, ...], tensorflow: str | None) -> None:
    jax.config.update("jax_platforms", "cpu")
    if device == "gpu":
        targets = list(map(find_target, names)) or [target for target in all_targets() if target.serving_gpu]
        known = json.loads((REGISTRY / "gpu.json").read_text())
        with plain_errors():
            known |= {target.name: on_the_gpu(target, tensorflow) for target in targets}
        files = {"gpu.json": json.dumps(dict(sorted(known.items())), indent=2) + "\n"}
    else:
        files = render([measure(release) for release in RELEASES])
        files["linked_ops.json"] = render_linked()
    stale = [
        name for name, text in files.items() if not (REGISTRY / name).exists() or (REGISTRY / name).read_text() != text
    ]
    if check and stale:
        raise click.ClickException(f"{', '.join(stale)} differ from what the releases do")
    for name in stale:
        (REGISTRY / name).write_text(files[name])


if __name__ == "__main__":
    main()
