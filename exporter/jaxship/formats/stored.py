"""The modules in a SavedModel, a jax.export file or a StableHLO file, as bytes.

Nothing here parses MLIR or imports JAX.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from jaxship.core import JaxshipError, PathLike, existing
from jaxship.core.problems import Problem
from jaxship.formats import call_module, layout, object_graph
from jaxship.formats.reader import SavedModel
from jaxship.formats.wire_pb2 import NodeDef
from jaxship_versions import Stamp

MAX_FILE_BYTES = 2**31

BYTECODE_MAGIC = b"ML\xefR"

_CUDNN_ATTENTION = b"__cudnn$fmha"  # How the names of its kernels begin. Bytecode stores a name as it is.
_HEAD_BYTES = 2**20
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_MLIR_TEXT = re.compile(rb"\b(func\.func|stablehlo\.\w|vhlo\.\w)|^\s*(module\b.*\{|#loc\d* = )", re.MULTILINE)
# MLIR's magic number, the version of its format, and the name of the producer.
_BYTECODE_HEADER = re.compile(rb"ML\xefR.StableHLO_v(\d{1,4}\.\d{1,4}\.\d{1,4})\0", re.DOTALL)


@dataclass(frozen=True)
class StoredModule:
    """A StableHLO module as it lies in a file, with what its XlaCallModule node says about it."""

    name: str
    bytecode: bytes
    stamp: Stamp
    signatures: tuple[str, ...]
    """Those that call it, or in a model without any, the functions. One that only computes gradients has none."""
    calls_tensorflow: bool = False
    shardy: bool = False
    """Whether the op tells TensorFlow to expect Shardy's annotations."""
    dimension_arguments: bool = False
    """Whether it has the `dim_args_spec` of the earliest serialization versions."""
    is_bare: bool = False
    """Whether it is a StableHLO file, which may be text, and whose stamp is of our making."""
    obstacles: tuple[Problem, ...] = ()
    """What was found in reading it that no target can run, and no rewrite mends."""

    @property
    def bytecode_version(self) -> str | None:
        return bytecode_version(self.bytecode)


def bytecode_version(bytecode: bytes) -> str | None:
    """The StableHLO version that bytecode was written for. None if its header does not say, as before mid-2023."""
    header = _BYTECODE_HEADER.match(bytecode)
    return header[1].decode() if header else None


def has_fused_attention(model: SavedModel) -> bool:
    """Whether a module of the model calls one of cuDNN's attention kernels."""
    return any(_CUDNN_ATTENTION in node.attr["module"].s for _, node in model.call_modules())


def export_file(path: PathLike) -> Path | None:
    """`path`, if it is a file and not a SavedModel's graph."""
    found = existing(path, "model")
    if found.is_dir() or found.name == layout.GRAPH:
        return None
    if not found.is_file() or found.stat().st_size > MAX_FILE_BYTES:
        raise JaxshipError(f"{found} is not a regular file of at most {MAX_FILE_BYTES} bytes")
    return found


def is_stablehlo(file: Path) -> bool:
    """Whether a file is MLIR, as bytecode or as text. Only its content counts, since no suffix is usual."""
    head = _read(file, _HEAD_BYTES)
    if head.startswith(BYTECODE_MAGIC):
        return True
    text = _as_utf8(head)
    return b"\0" not in text and _MLIR_TEXT.search(text) is not None


def stablehlo_content(file: Path) -> bytes:
    """The bytecode of a StableHLO file, or its text as UTF-8 with no byte order mark."""
    content = _read(file, MAX_FILE_BYTES)
    return content if content.startswith(BYTECODE_MAGIC) else _as_utf8(content)


def _read(file: Path, limit: int) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(min(limit, file.stat().st_size))
    except OSError as error:
        raise JaxshipError(f"cannot read {file}: {error.strerror}") from None


def _as_utf8(text: bytes) -> bytes:
    if text.startswith(_UTF16_MARKS):
        return text.decode("utf-16", errors="replace").encode()
    return text.removeprefix(codecs.BOM_UTF8)


def modules(model: SavedModel) -> list[StoredModule]:
    """A model's modules, in the order of `model.call_modules()`."""
    nodes_by_signature = {}
    for signature in model.signatures:
        nodes_by_signature[signature] = {(owner, node.name) for owner, node in reachable(model, [signature])}
    for name, function in object_graph.functions(model).items():
        running = reachable(model, [], functions=[function.definition.signature.name])
        nodes_by_signature[name] = {(owner, node.name) for owner, node in running}

    found = []
    for owner, node in model.call_modules():
        callers = [signature for signature, nodes in nodes_by_signature.items() if (owner, node.name) in nodes]
        module = StoredModule(
            name=f"{owner}/{node.name}" if owner else node.name,
            bytecode=call_module.attr(node, "module").s,
            stamp=call_module.read_stamp(node),
            signatures=tuple(callers),
            calls_tensorflow=bool(call_module.attr(node, "function_list").list.func),
            shardy=call_module.attr(node, "use_shardy_partitioner").b,
            dimension_arguments=bool(call_module.attr(node, "dim_args_spec").list.s),
        )
        found.append(module)
    return found


def reachable(
    model: SavedModel, signatures: Iterable[str], roots: Iterable[str] = (), functions: Iterable[str] = ()
) -> Iterator[tuple[str | None, NodeDef]]:
    """The nodes that run for these signatures, root nodes or functions, each with the function that holds it."""
    tensors = list(roots)
    for signature in signatures:
        tensors += [info.name for info in model.meta.signature_def[signature].outputs.values()]
    pending: list[tuple[str | None, NodeDef]] = [(None, node) for node in _needed_for(model, tensors)]

    unvisited = {function.signature.name: function for function in model.meta.graph_def.library.function}
    for name in functions:
        if name in unvisited:
            pending += [(name, inner) for inner in unvisited.pop(name).node_def]
    while pending:
        owner, node = pending.pop()
        yield owner, node
        for name in _possible_callees(node):
            if name in unvisited:
                pending += [(name, inner) for inner in unvisited.pop(name).node_def]


def _needed_for(model: SavedModel, tensors: Iterable[str]) -> list[NodeDef]:
    """The nodes of the main graph that these tensors depend on."""
    unvisited = {node.name: node for node in model.meta.graph_def.node}
    pending = list(tensors)
    needed = []
    while pending:
        name = pending.pop().removeprefix("^").partition(":")[0]
        if name in unvisited:
            node = unvisited.pop(name)
            needed.append(node)
            pending += node.input
    return needed


def _possible_callees(node: NodeDef) -> list[str]:
    """A node calls a function by naming it in an attribute, or by having it as its op."""
    names = [node.op]
    for value in node.attr.values():
        names.append(value.func.name)
        names += [function.name for function in value.list.func]
    return names
