"""What every framework adapter returns, and the notices that they share."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxship.capture import trees
from jaxship.core import Notify, UsageError

TRAINING_MODE = "the model was in training mode and is exported for inference; your object is unchanged"
_INFERENCE_FLAGS = dict.fromkeys(("train", "training", "is_training"), False)
_INFERENCE_FLAGS |= dict.fromkeys(("deterministic", "use_running_average"), True)


@dataclass(frozen=True)
class Adapted:
    """A model object. `use(weights, action)` calls `action` on a copy of it that holds `weights`."""

    weights: Any
    use: Callable[[Any, Callable[[Any], Any]], Any]


@dataclass(frozen=True)
class Callee:
    """What a signature computes: `call(weights, inputs)`."""

    weights: Any
    call: Callable[[Any, Sequence[Any]], Any]
    input_names: Sequence[str] = ()
    """The order that `call` wants, for a model whose inputs have names of their own."""


def bind_method(model: Adapted, method: str, params: Any, notify: Notify) -> Callee:
    """Call a method of a model that holds its own weights."""
    if params is not None:
        raise UsageError("this model holds its own weights; load them into it, and leave out params")

    def call(weights: Any, inputs: Sequence[Any]) -> Any:
        def action(copy: Any) -> Any:
            function = getattr(copy, method)
            return function(*inputs, **inference_arguments(function, len(inputs), notify))

        return model.use(weights, action)

    return Callee(model.weights, call)


def inference_arguments(function: Callable[..., Any], given: int, notify: Notify) -> dict[str, bool]:
    """Flags such as `train=False` for a function that would otherwise train, after `given` positional arguments."""
    parameters = list(inspect.signature(function).parameters.values())
    spare = parameters[given:] + [p for p in parameters[:given] if p.kind is p.KEYWORD_ONLY]
    flags = {p.name: _INFERENCE_FLAGS[p.name] for p in spare if _INFERENCE_FLAGS.get(p.name, p.default) != p.default}
    if flags:
        notify(f"the model is called for inference, with {', '.join(f'{k}={v}' for k, v in flags.items())}")
    return flags


def inference_fields(values: dict[str, Any]) -> dict[str, bool]:
    """The inference values of those fields that are set for training."""
    return {name: flag for name, flag in _INFERENCE_FLAGS.items() if values.get(name) is (not flag)}


def report_changes(before: Any, after: Any, notify: Notify) -> None:
    """Say which leaves of a model's state a call replaced."""
    old = dict(trees.flatten(before)[0])
    report_frozen((trees.join(p) for p, leaf in trees.flatten(after)[0] if old.get(p, leaf) is not leaf), notify)


def report_frozen(names: Iterable[str], notify: Notify) -> None:
    if listed := list(names):
        notify(
            f"state is frozen at its present value: each call would update {', '.join(listed[:4])}"
            f"{' and more' if listed[4:] else ''}, but a served model keeps nothing between requests; "
            "to vary it, make it an input"
        )
