"""What to export: functions, the weights that they share, and the inputs that they take."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from jaxship.core.names import DEFAULT_SIGNATURE, INIT_SIGNATURE, WARMUP_PREFIX
from jaxship_versions.errors import UsageError, suggest


@dataclass(frozen=True, eq=False)
class Signature:
    """One more entry point of a `Model`, over the same weights. The arguments mean what they do there."""

    fn: Any
    inputs: Mapping[str, Any] = field(default_factory=dict)
    constraints: Sequence[str] = ()
    _: KW_ONLY
    defaults: Mapping[str, Any] = field(default_factory=dict)
    preprocess: Any = None
    postprocess: Any = None

    def __post_init__(self) -> None:
        if not callable(self.fn) and not hasattr(self.fn, "apply"):
            raise UsageError(f"expected a function or a framework's model to export, got {type(self.fn).__name__}")
        if not isinstance(self.inputs, Mapping):
            raise UsageError('inputs must map names to specs, as in inputs={"x": "f32[b,128]"}')


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A function with its weights and inputs.

        Model(apply, params=params, inputs={"ids": "i32[b,s]", "mask": "i32[b,s]"}, constraints=["s <= 512"])

    Attributes:
        fn: Called as `fn(params, *inputs)`, or `fn(*inputs)` when `params` is None. It may also be a Flax NNX, Flax
            Linen, Equinox, Haiku or Keras model, or a method of one. It becomes the signature `serving_default`.
        params: Any nest of arrays. Arrays become variables; other leaves are passed to `fn` as they are.
        inputs: One spec per argument, in order: `"f32[b,128]"`, a `jax.ShapeDtypeStruct`, or a nest of those.
            A built Keras model needs none.
        constraints: Facts about symbolic dimensions, checked on each request.
        defaults: Values for inputs that a request may leave out.
        signatures: More entry points, by name.
        aliases: Other names for signatures: `{"embed": "serving_default"}`.
        preprocess: A `jaxship.tf.Processor` that turns the request into `inputs`.
        postprocess: A `jaxship.tf.Processor` that turns the outputs into the response.
    """

    fn: Any
    params: Any = None
    inputs: Mapping[str, Any] = field(default_factory=dict)
    constraints: Sequence[str] = ()
    _: KW_ONLY
    defaults: Mapping[str, Any] = field(default_factory=dict)
    signatures: Mapping[str, Signature] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    preprocess: Any = None
    postprocess: Any = None

    def __post_init__(self) -> None:
        names = [DEFAULT_SIGNATURE, *self.signatures, *self.aliases]
        for name in names:
            if not _can_name_a_signature(name):
                raise UsageError(f"{name!r} cannot be the name of a signature")
            if names.count(name) > 1:
                raise UsageError(
                    f"two signatures are named {name!r}; the model's own function is {DEFAULT_SIGNATURE!r}"
                )
        signatures = all_signatures(self)
        for name, signature in signatures.items():
            if not isinstance(signature, Signature):
                raise UsageError(f"signature {name!r} must be a jaxship.Signature(fn, inputs=...)")
        for alias, name in self.aliases.items():
            if name not in signatures:
                raise UsageError(f"alias {alias!r} points to no signature: {name!r}{suggest(str(name), signatures)}")


def all_signatures(model: Model) -> dict[str, Signature]:
    """Every entry point of a model by name, with its own function first. Aliases are left out."""
    own_fields = {each.name: getattr(model, each.name) for each in dataclasses.fields(Signature)}
    return {DEFAULT_SIGNATURE: Signature(**own_fields), **model.signatures}


def _can_name_a_signature(name: object) -> bool:
    if not isinstance(name, str) or not name:
        return False
    is_reserved = name.startswith((INIT_SIGNATURE, WARMUP_PREFIX))
    return name.isprintable() and not is_reserved
