"""The TensorFlow ops around a module, judged against a target's own list of ops."""

from collections.abc import Callable, Collection, Iterable, Iterator

from jaxship.core import dtypes
from jaxship.core.problems import Problem, problem
from jaxship.formats.wire_pb2 import NodeDef
from jaxship_versions import Target, all_targets
from jaxship_versions.tensorflow_ops import ops_of

_PYTHON = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
# One only names a variable in errors. The other matters only if the module has Shardy's ops, and those are judged.
_HARMLESS = ("debug_name", "use_shardy_partitioner")


def problems(nodes: Iterable[NodeDef], functions: Collection[str], target: Target) -> list[Problem]:
    """`functions` are the names in the graph's library, which a node may use as its op."""
    found: dict[str, Problem] = {}
    for node in nodes:
        if node.op in _PYTHON:
            found[node.op] = problem("python_op", f"TensorFlow op {node.op}")
        elif node.op not in functions and not node.op.startswith("_"):
            for subject, accepts in _needs(node, target):
                if subject not in found and not accepts(target):
                    found[subject] = problem("tensorflow_op", subject, accepts)
    return list(found.values())


def _needs(node: NodeDef, target: Target) -> Iterator[tuple[str, Callable[[Target], bool]]]:
    op = node.op
    yield f"TensorFlow op {op}", lambda t: op in ops_of(t)
    if op not in ops_of(target):
        return
    known, newest = ops_of(target)[op], ops_of(all_targets()[-1]).get(op, {})
    for name, value in node.attr.items():
        # TensorFlow ignores an attribute that it does not know, which is harmless only at its default value.
        if name not in known and not name.startswith("_") and name not in _HARMLESS:
            if value.SerializeToString(deterministic=True).hex() != newest.get(name, {}).get("default"):
                yield f"attribute {name!r} of TensorFlow op {op}", lambda t, n=name: n in ops_of(t).get(op, {})  # type: ignore[misc]
        elif "types" in known.get(name, {}):
            for number in [value.type] if value.HasField("type") else value.list.type:

                def allows(t: Target, name: str = name, number: int = number) -> bool:
                    return number in ops_of(t).get(op, {}).get(name, {"types": []}).get("types", [number])

                yield f"TensorFlow op {op} on {dtypes.describe_enum(number)}", allows
    for name, attribute in known.items():
        # Saving strips attributes at their default value, and an older release may have no default for them.
        if "default" not in attribute and name not in node.attr:

            def has_default(t: Target, name: str = name) -> bool:
                return "default" in ops_of(t).get(op, {}).get(name, {})

            yield f"a default for attribute {name!r} of TensorFlow op {op}", has_default
