"""Reading a StableHLO file. It has no stamp and no signature, so both are worked out from the module."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxship.core import DEFAULT_SIGNATURE, JaxshipError
from jaxship.core.problems import Problem, problem
from jaxship.formats import stored
from jaxship.formats.manifest import SignatureInfo
from jaxship.formats.stored import StoredModule
from jaxship.hlo import branches, parsing, stablehlo
from jaxship.hlo.bare import dialects, entry, shapes
from jaxship.hlo.restamp import restamp
from jaxship.hlo.rewrites import effect_tokens
from jaxship.hlo.stablehlo import Module
from jaxship.jax_compat import ir
from jaxship_versions import Stamp, all_targets
from jaxship_versions.settings import DEFAULT_PLATFORMS
from jaxship_versions.stamp import PLATFORMS

_KEPT_ATTRIBUTES = ("sym_name", "mhlo.num_partitions", stablehlo.POLYMORPHISM_MARK)
"""The others describe the producer's own calling convention: layouts, aliases and prefetches."""
_TEXT_POSITION = re.compile(r"^-:(?=\d+$)")


@dataclass(frozen=True)
class BareModule:
    """A StableHLO file, ready for the rewrites and the gate."""

    stored: StoredModule
    module: Module
    signature: SignatureInfo


def read(path: Path, named_platforms: Sequence[str]) -> BareModule:
    """Parse the file, and fit it to a stamp that every target accepts, for the named or the default platforms."""
    content = stored.stablehlo_content(path)
    module = parsing.parse_any(content, f"the StableHLO in {path}")
    _name_the_entry(module, path)
    module, obstacles = dialects.to_stablehlo(module)
    obstacles += shapes.problems(module)
    obstacles += _replica_problems(module)
    other_attributes = [name for name in module.attributes if name not in _KEPT_ATTRIBUTES]
    stablehlo.drop_attributes(module.mlir.operation, *other_attributes)
    if effect_tokens.find(module):
        effect_tokens.remove_effect_tokens(module, [module.main])

    platforms = tuple(named_platforms) or DEFAULT_PLATFORMS
    own_platforms: tuple[str, ...] = ()
    if stablehlo.takes_platform_index(module.main):
        if len(named_platforms) < 2 and branches.differ(module, PLATFORMS):
            message = "the module has separate code for several platforms, and a StableHLO file does not say which"
            obstacles.append(Problem("platform", message, "name each with --platform, in the order of its export"))
        if len(platforms) > 1:
            own_platforms = platforms
        else:
            _fix_platform_index(module)
    signature = entry.adapt(module, path, has_platform_index=bool(own_platforms))
    version = min(target.highest_version for target in all_targets())
    stamp = Stamp(version, platforms, ())
    restamp(module, Stamp(version, own_platforms, ()), stamp)
    module.changed()
    as_stored = StoredModule(path.name, content, stamp, (DEFAULT_SIGNATURE,), is_bare=True, obstacles=tuple(obstacles))
    return BareModule(as_stored, module, signature)


def located(location: str, name: str) -> str:
    """A problem's location with the file's `name`, if it is a line of the text, which the parser calls `-`."""
    return _TEXT_POSITION.sub(lambda _: f"{name}:", location)


def _name_the_entry(module: Module, path: Path) -> None:
    """Make `main` of the one public function that no other calls. Some producers call it `forward`."""
    functions = module.functions()
    if not all(function.regions[0].blocks for function in functions.values()):
        raise JaxshipError(f"the StableHLO in {path} declares a function without a body")
    if "main" not in functions:
        called = module.callers()
        uncalled = [name for name in functions if name not in called]
        public = [name for name in uncalled if _is_public(functions[name])]
        candidates = public or uncalled
        if len(candidates) != 1:
            raise JaxshipError(
                f"the StableHLO in {path} has no function @main",
                detail=f"it has {candidates[:8] or 'none to call'}",
                fix="rename the function that is to be served to @main",
            )
        functions[candidates[0]].attributes["sym_name"] = ir.StringAttr.get("main", module.context)
    if "main" in module.callers():
        raise JaxshipError(f"the StableHLO in {path} calls its own @main, and XLA has no recursion")
    for name, function in module.functions().items():
        visibility = "public" if name == "main" else "private"
        function.attributes["sym_visibility"] = ir.StringAttr.get(visibility, module.context)
    module.run("symbol-dce")


def _is_public(function: stablehlo.Op) -> bool:
    return str(stablehlo.attributes(function).get("sym_visibility", '"public"')) == '"public"'


def _replica_problems(module: Module) -> Iterator[Problem]:
    """A module for several replicas is what one of them computes on its share."""
    replicas = stablehlo.attributes(module.mlir.operation).get("mhlo.num_replicas")
    if isinstance(replicas, ir.IntegerAttr) and replicas.value > 1:
        yield problem("several_devices", f"a module for {replicas.value} replicas")


def _fix_platform_index(module: Module) -> None:
    """Take the first platform's branch, since a module for one platform is given no index."""
    main = module.main
    block = stablehlo.entry_block(main)
    _, *attributes = stablehlo.argument_attributes(main)
    with stablehlo.before(block.operations[0]):
        index = stablehlo.integer(0, bits=block.arguments[0].type.element_type.width)
    block.arguments[0].replace_all_uses_with(index)
    block.erase_argument(0)
    stablehlo.set_argument_attributes(main, attributes)
    stablehlo.sync_function_type(main)
    module.changed()
