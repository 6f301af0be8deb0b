"""Parsing a stored module, with a clear message for each way that it can fail."""

import re
from collections.abc import Sequence
from pathlib import Path

from jaxship.core import DEFAULT_SIGNATURE, JaxshipError
from jaxship.formats import stored
from jaxship.formats.stored import StoredModule
from jaxship.hlo.stablehlo import Module
from jaxship.jax_compat import Exported, exports, foreign, ir, mlir, support
from jaxship_versions import Stamp, version_tuple

_LINE_OF_TEXT = re.compile(r'loc\("-":([1-9]\d*):')
_X64_TYPES = ("float64", "int64", "uint64", "complex128")


def parse(module: StoredModule) -> Module:
    """Parse a stored module's bytecode, and check that it is well formed."""
    parsed = parse_any(module.bytecode, f"module {module.name!r}")
    functions = parsed.functions()
    if "main" not in functions or not all(function.regions[0].blocks for function in functions.values()):
        raise JaxshipError(f"module {module.name!r} is corrupt: it has no main function, or a function with no body")
    if len(module.stamp.platforms) > 1 and not parsed.arguments:
        raise JaxshipError(
            f"module {module.name!r} is corrupt: it is for several platforms, but takes no platform index"
        )
    return parsed


def parse_any(content: bytes, subject: str) -> Module:
    """Parse MLIR as text, or as bytecode from any producer. `subject` names it in errors."""
    version = stored.bytecode_version(content)
    newest = mlir.newest_readable_version()
    context = mlir.new_context()
    with mlir.diagnostics(context) as messages:
        try:
            parsed = Module.from_bytecode(content, context) if version else Module(foreign.parse(content, context))
            parsed.mlir.operation.verify()
        except (ValueError, RuntimeError, MemoryError, ir.MLIRError) as error:
            if version and version_tuple(version) > version_tuple(newest):
                raise JaxshipError(
                    f"{subject} is StableHLO {version}, and the installed jaxlib reads up to {newest}",
                    fix=f"pip install '{_jax_requirement(version)}' (the newest JAX needs Python 3.12 or later)",
                ) from None
            raise _unreadable(content, subject, error, messages) from None
    return parsed


def _unreadable(content: bytes, subject: str, error: Exception, messages: Sequence[str]) -> JaxshipError:
    diagnostics = getattr(error, "error_diagnostics", [])
    reasons = [*(diagnostic.message for diagnostic in diagnostics), *messages, str(error)]
    reason = reasons[0].partition("\n")[0][:200]
    if stored.bytecode_version(content):
        return JaxshipError(f"{subject} is truncated or corrupt: {reason}")
    position = _LINE_OF_TEXT.match(str(diagnostics[0].location)) if diagnostics else None
    if position:
        reason = f"line {position[1]}: {reason}"
    return JaxshipError(
        f"{subject} is corrupt, or in a form that this jaxlib cannot read: {reason}",
        fix="have its producer lower it to StableHLO alone, and write that as a portable artifact",
    )


def _jax_requirement(version: str) -> str:
    """The requirement, for pip, of a JAX that can read a version of StableHLO."""
    for jax_version, readable in support.TESTED.items():
        if version_tuple(readable) >= version_tuple(version):
            return f"jax>={jax_version}"
    newest_tested = list(support.TESTED)[-1]
    return f"jax>{newest_tested}"


def read_export(path: Path) -> tuple[Exported, StoredModule]:
    """A serialized `jax.export.Exported`, to be called on one device, and its module."""
    if stored.is_stablehlo(path):
        raise JaxshipError(
            f"{path} is StableHLO, which holds no JAX function to export", fix="give it to jaxship retarget"
        )
    try:
        exported = foreign.on_one_device(exports.deserialize(path.read_bytes()))
    except Exception as error:  # The flatbuffers reader validates nothing, so corrupt bytes raise anything.
        raise JaxshipError(
            f"{path} is not a SavedModel or StableHLO, and this JAX cannot read it as a jax.export file: "
            f"{type(error).__name__}: {str(error)[:200]}",
            fix="if it is whole and comes from a newer JAX, install that JAX",
        ) from None
    checks = tuple(str(check) for check in exported.disabled_safety_checks)
    stamp = Stamp(exported.calling_convention_version, tuple(exported.platforms), checks)
    bytecode = bytes(exported.mlir_module_serialized)
    return exported, StoredModule(exported.fun_name, bytecode, stamp, (DEFAULT_SIGNATURE,), shardy=True)


def has_64_bits(exported: Exported) -> bool:
    """Whether an export takes or returns a type that JAX has only under x64."""
    return any(str(aval.dtype) in _X64_TYPES for aval in (*exported.in_avals, *exported.out_avals))
