"""What every framework adapter returns, and the notices that they share."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jaxship.capture import trees
from jaxship.capture.boundary import Parameters
from jaxship.core import Notify, UsageError

T = TypeVar("T")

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
    parameters: Parameters = field(default_factory=dict)
    """What the function calls its inputs, in the order that `call` wants."""


def positional(function: Callable[..., object], skip: int = 0) -> Parameters:
    """A function's named positional parameters, after the first `skip`."""
    with contextlib.suppress(TypeError, ValueError):  # A built-in may not say.
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        return {each.name: each.default for each in named[skip:]}
    return {}


def bind_method(model: Adapted, own: Callable[..., object], method: str, params: Any, notify: Notify) -> Callee:
    """Call a method of a model that holds its own weights. `own` is that method of the user's object."""
    if params is not None:
        raise UsageError("this model holds its own weights; load them into it, and leave out params")

    def call(weights: Any, inputs: Sequence[Any]) -> Any:
        def action(copy: Any) -> Any:
            function = getattr(copy, method)
            return function(*inputs, **inference_arguments(function, len(inputs), notify))

        return model.use(weights, action)

    return Callee(model.weights, call, positional(own))


def inference_arguments(
    function: Callable[..., object], count: int, notify: Notify, given: Collection[str] = ()
) -> dict[str, bool]:
    """Flags such as `train=False` for a function that would otherwise train, after `count` positional arguments."""
    parameters = list(inspect.signature(function).parameters.values())
    spare = [
        p for index, p in enumerate(parameters) if (index >= count or p.kind is p.KEYWORD_ONLY) and p.name not in given
    ]
    flags = {p.name: _INFERENCE_FLAGS[p.name] for p in spare if _INFERENCE_FLAGS.get(p.name, p.default) != p.default}
    if flags:
        notify(f"the model is called for inference, with {', '.join(f'{k}={v}' for k, v in flags.items())}")
    return flags


def inferring(model: T, notify: Notify) -> T:
    """Our copy of a model, whose methods default to inference where they would default to training."""

    def with_flags(method: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(method)
        def call(*arguments: object, **keywords: object) -> object:
            unset = inference_arguments(method, len(arguments), notify, given=keywords)
            return method(*arguments, **keywords, **unset)

        return call

    kind = type(model)
    methods = {name: inspect.unwrap(f) for name in dir(kind) if inspect.isfunction(f := getattr(kind, name, None))}
    wrapped = {
        name: with_flags(f)
        for name, f in methods.items()
        if name != "__init__" and inference_arguments(f, 0, lambda _: None)
    }
    if wrapped:
        object.__setattr__(
            model, "__class__", types.new_class(kind.__name__, (kind,), exec_body=lambda ns: ns.update(wrapped))
        )
    return model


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
