"""The modules in a SavedModel or a jax.export file, as bytes. Nothing here parses MLIR or imports JAX."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from jaxship.core import JaxshipError, PathLike, existing
from jaxship.formats import call_module, layout
from jaxship.formats.reader import SavedModel
from jaxship.formats.wire_pb2 import NodeDef
from jaxship_versions import Stamp

MAX_FILE_BYTES = 2**31


@dataclass(frozen=True)
class StoredModule:
    name: str
    bytecode: bytes
    stamp: Stamp
    signatures: tuple[str, ...]
    """Those that call it. A module that only computes gradients has none."""
    calls_tensorflow: bool = False
    shardy: bool = False
    """Whether the op tells TensorFlow to expect Shardy's annotations."""
    dimension_arguments: bool = False
    """Whether it has the `dim_args_spec` of the earliest serialization versions."""

    @property
    def bytecode_version(self) -> str | None:
        return bytecode_version(self.bytecode)


def bytecode_version(bytecode: bytes) -> str | None:
    match = re.match(rb"ML\xefR.StableHLO_v(\d{1,4}\.\d{1,4}\.\d{1,4})\0", bytecode[:64], re.DOTALL)
    return match[1].decode() if match else None


def export_file(path: PathLike) -> Path | None:
    """`path`, if it is a file and not a SavedModel's graph."""
    found = existing(path, "model")
    if found.is_dir() or found.name == layout.GRAPH:
        return None
    if not found.is_file() or found.stat().st_size > MAX_FILE_BYTES:
        raise JaxshipError(f"{found} is not a regular file of at most {MAX_FILE_BYTES} bytes")
    return found


def modules(model: SavedModel) -> list[StoredModule]:
    """In the order of `model.call_modules()`."""
    used = {name: {(owner, node.name) for owner, node in reachable(model, [name])} for name in model.signatures}
    return [
        StoredModule(
            f"{owner}/{node.name}" if owner else node.name,
            call_module.attr(node, "module").s,
            call_module.read_stamp(node),
            tuple(name for name, nodes in used.items() if (owner, node.name) in nodes),
            bool(call_module.attr(node, "function_list").list.func),
            call_module.attr(node, "use_shardy_partitioner").b,
            bool(call_module.attr(node, "dim_args_spec").list.s),
        )
        for owner, node in model.call_modules()
    ]


def reachable(
    model: SavedModel, signatures: Iterable[str], roots: Iterable[str] = ()
) -> Iterator[tuple[str | None, NodeDef]]:
    """The nodes that run for these signatures or root nodes, each with the function that holds it."""
    graph = {node.name: node for node in model.meta.graph_def.node}
    functions = {function.signature.name: function for function in model.meta.graph_def.library.function}
    tensors = [*roots, *(info.name for name in signatures for info in model.meta.signature_def[name].outputs.values())]
    pending: list[tuple[str | None, NodeDef]] = []
    seen_nodes, seen_functions = set(), set()
    while tensors or pending:
        if tensors:
            name = tensors.pop().removeprefix("^").partition(":")[0]
            if name in graph and name not in seen_nodes:
                seen_nodes.add(name)
                tensors += graph[name].input
                pending.append((None, graph[name]))
            continue
        owner, node = pending.pop()
        yield owner, node
        for name in (node.op, *(f.name for value in node.attr.values() for f in (value.func, *value.list.func))):
            if name in functions and name not in seen_functions:
                seen_functions.add(name)
                pending += [(name, inner) for inner in functions[name].node_def]
