"""The ops that TF Serving links beside TensorFlow's own, such as TF Text's. Here they come from their own wheels."""

from collections.abc import Collection
from pathlib import Path

from jaxship.core import JaxshipError
from jaxship.formats import SavedModel, stored
from jaxship.runtime import install
from jaxship_versions import Target
from jaxship_versions.tensorflow_ops import linked_packages

_LIBRARIES = {
    "tensorflow-text": "tensorflow_text/python/*/_*.so",
    "tensorflow-decision-forests": "tensorflow_decision_forests/tensorflow/ops/inference/inference.so",
}
"""Where each package's wheel has the libraries of the ops that the server links."""


def used_by(model: SavedModel, target: Target) -> dict[str, str]:
    """The linked ops that loading and serving the model run, each with the package that it is from."""
    packages = linked_packages(target)
    graph = model.meta.graph_def
    ops = {node.op for node in graph.node}
    in_functions = {node.op for function in graph.library.function for node in function.node_def}
    if not in_functions.isdisjoint(packages):
        running = stored.reachable(model, model.meta.signature_def, [model.meta.saver_def.restore_op_name])
        ops.update(node.op for _, node in running)
    return {op: packages[op] for op in sorted(ops) if op in packages}


def libraries(package: str, version: str | None, tensorflow: Path) -> list[Path]:
    """A package's op libraries: those beside the TensorFlow in the folder `tensorflow`, or else its wheel's.

    `version` is that of the wheel that was built for this TensorFlow. With none, there may be no libraries.
    """
    found = sorted(tensorflow.parent.glob(_LIBRARIES[package]))
    if found or version is None:
        return found
    return sorted(install.wheel(package, version).glob(_LIBRARIES[package]))


def require_loaded(used: dict[str, str], registered: Collection[str], target: Target) -> None:
    """Refuse a model with a linked op that no library has registered."""
    for op, package in used.items():
        if op not in registered:
            raise JaxshipError(
                f"the model cannot be run here, since it has the op {op}",
                detail=f"TF Serving links that op, but no wheel of {package} loads it into TensorFlow {target.release}",
                fix="try the model in a real server, with jaxship verify --url",
            )
