"""Flax NNX modules."""

from collections.abc import Callable
from typing import Any

from flax import nnx

from jaxship.capture import trees
from jaxship.capture.frameworks import adapted
from jaxship.capture.frameworks.adapted import Adapted, Callee
from jaxship.core import Notify


def adapt(model: Any, notify: Notify, native: bool) -> Adapted:
    copy = nnx.clone(model)
    modules = [node for _, node in nnx.iter_graph(copy) if isinstance(node, nnx.Module)]
    if any(adapted.inference_fields(vars(module)) for module in modules):
        notify(adapted.TRAINING_MODE)
    copy.eval()
    for module in modules:
        for name, flag in adapted.inference_fields(vars(module)).items():
            setattr(module, name, flag)
    graph, state = nnx.split(copy)
    if native:
        return Adapted(state, lambda values, action: action(adapted.inferring(nnx.merge(graph, values), notify)))
    # Through the pure dict, so that names do not end in "value".
    weights = nnx.to_pure_dict(state)
    _, rebuild = trees.flatten(state)
    paths = [path for path, _ in trees.flatten(state)[0]]

    def use(values: Any, action: Callable[[Any], Any]) -> Any:
        by_path = dict(trees.flatten(values)[0])
        traced = nnx.merge(graph, rebuild([by_path[p if p in by_path else _without_value(p)] for p in paths]))
        result = action(adapted.inferring(traced, notify))
        adapted.report_changes(values, nnx.to_pure_dict(nnx.state(traced, nnx.Not(nnx.Param))), notify)
        return result

    return Adapted(weights, use)


def _without_value(path: trees.Path) -> trees.Path:
    last = max(index for index, step in enumerate(path) if step == "value")
    return path[:last] + path[last + 1 :]


def bind(model: Any, method: str, params: Any, notify: Notify, native: bool) -> Callee:
    return adapted.bind_method(adapt(model, notify, native), getattr(model, method), method, params, notify)
