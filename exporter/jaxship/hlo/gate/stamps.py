"""Rules about a module as a whole: whether its stamp is true of it, and whether the target can read its bytes."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from jaxship.core.kinds import RETARGET
from jaxship.core.problems import Problem, problem
from jaxship.formats.stored import BYTECODE_MAGIC, StoredModule
from jaxship.hlo import branches, stablehlo
from jaxship.hlo.gate.findings import Candidate
from jaxship.hlo.rewrites import effect_tokens, sharding
from jaxship.hlo.stablehlo import Module
from jaxship.jax_compat import mlir
from jaxship_versions import PLATFORM_CHECK, SHAPE_CHECK, Capability, Feature, Stamp, Target, version_tuple

_OLDEST_ACCEPTED = 4  # TensorFlow still runs versions that we no longer write.
_FIRST_PORTABLE_VERSION = "0.9.0"
_FORMAT_VERSION_BYTE = 4  # MLIR's own format version follows its four magic bytes.


def problems(candidate: Candidate, target: Target, platforms: Sequence[str]) -> Iterator[Problem]:
    """The problems of a module as a whole, on some platforms."""
    stamp = candidate.stamp
    stored = candidate.stored
    if stored:
        yield from stored.obstacles
    yield from _calling_convention(candidate, target)
    yield from _required_declarations(candidate.module, stamp)
    if stamp.platforms and not stamp.disables(PLATFORM_CHECK):
        for platform in platforms:
            if platform not in stamp.platforms:
                refusal = problem("platform", f"platform {platform}")
                yield dataclasses.replace(refusal, message=f"{refusal.message} ({', '.join(stamp.platforms)})")
    if candidate.rewritten:
        old_platforms = stored.stamp.platforms if stored else ()
        yield from _as_written(candidate.module, stamp, old_platforms)
    elif stored:
        yield from _as_stored(candidate.module, stored, target, platforms)


def _calling_convention(candidate: Candidate, target: Target) -> Iterator[Problem]:
    """The first reason, if any, why the target cannot call `main` under the stamp's serialization version."""
    stamp = candidate.stamp
    stored = candidate.stored
    version = f"serialization version {stamp.version}"

    def accepts(other: Target) -> bool:
        return _OLDEST_ACCEPTED <= stamp.version <= other.highest_version

    allows_tokens = stamp.allows(Feature.EFFECT_TOKENS) or (stored and stored.calls_tensorflow)
    if stored and stored.dimension_arguments:
        yield Problem("version", "the module takes dimension arguments, as before JAX 0.4.14", "export it again")
    elif not accepts(target):
        yield problem("version", version, accepts)
    elif not allows_tokens and effect_tokens.find(candidate.module):
        yield problem("version", f"an effect token under {version}")


def _required_declarations(module: Module, stamp: Stamp) -> Iterator[Problem]:
    """What the serialization version requires a module to declare, and this one does not."""
    version = f"serialization version {stamp.version}"
    mark = stablehlo.attributes(module.mlir.operation).get(stablehlo.POLYMORPHISM_MARK)
    is_marked = str(mark) == "true"
    if stamp.allows(Feature.POLYMORPHISM_ATTRIBUTE) and not is_marked and module.is_polymorphic():
        yield problem("version", f"a symbolic module without {stablehlo.POLYMORPHISM_MARK}, under {version},")
    if not stamp.platforms and stamp.allows(Feature.DISABLED_CHECKS):  # The same version made the list compulsory.
        message = f"the module lists no platform, which {version} does not allow"
        yield Problem("version", message, RETARGET, remedy="retarget")


def _as_written(module: Module, stamp: Stamp, old_platforms: tuple[str, ...]) -> Iterator[Problem]:
    """The problems of a module that we are about to write. `old_platforms` are those that it was stored with."""
    is_checked_or_waived = stamp.allows(Feature.SHAPE_ASSERTIONS) or stamp.disables(SHAPE_CHECK)
    if not is_checked_or_waived and not stablehlo.all_static(module.arguments):
        yield problem("unchecked_shapes", f"serialization version {stamp.version}")
    added_platforms = stamp.platforms[len(old_platforms) :]
    if len(old_platforms) > 1 and added_platforms and branches.differ(module, old_platforms):
        message = f"the module has separate code for {' and '.join(old_platforms)}, and none for {added_platforms[0]}"
        yield Problem("platform", message, "export it again with --platform")


def _as_stored(module: Module, stored: StoredModule, target: Target, platforms: Sequence[str]) -> Iterator[Problem]:
    """The problems of a module whose stored bytes TensorFlow will read."""

    def can(capability: Capability) -> Callable[[Target], bool]:
        return lambda other: all(other.can(capability, platform) for platform in platforms)

    is_read_as_it_is = stored.bytecode_version is not None or not stored.is_bare
    if is_read_as_it_is and not can(Capability.LOCATION_RANGES)(target) and module.has_location_ranges:
        yield problem("bytecode", "a source location with a column range", can(Capability.LOCATION_RANGES))
    if sharding.is_annotated(module):
        runs_shardy = stored.shardy and stored.stamp.allows(Feature.SHARDY)
        if not runs_shardy or sharding.partitions(module) != 1:
            yield problem("needs_rewrite", "sharding")
        elif not can(Capability.SHARDY)(target):
            yield problem("needs_rewrite", "sharding", can(Capability.SHARDY))


def readable(stored: StoredModule, module: Module, target: Target) -> bool:
    """Whether a target can read a module's stored bytes.

    Newer bytecode is still readable if it uses nothing that we would not write for the target ourselves. So is
    bytecode whose header names no version, which may also use the first forms of the ops.
    """
    version = stored.bytecode_version
    if version is None and stored.is_bare:
        return True  # Whoever puts such a file into a model writes it as portable bytecode first.
    if version is not None and version_tuple(version) <= version_tuple(target.stablehlo_version):
        return True
    if not stored.bytecode.startswith(BYTECODE_MAGIC) or b"vhlo" not in stored.bytecode:  # Text, or plain ops.
        return False
    try:
        ours = module.to_bytecode(target.bytecode_version, keep_locations=True)
    except ValueError:
        return False
    if stored.bytecode[_FORMAT_VERSION_BYTE] > ours[_FORMAT_VERSION_BYTE]:
        return False
    known = mlir.versioned_op_names(ours)
    if version is None:
        with contextlib.suppress(ValueError):
            known |= mlir.versioned_op_names(module.to_bytecode(_FIRST_PORTABLE_VERSION))
    return mlir.versioned_op_names(stored.bytecode) <= known
