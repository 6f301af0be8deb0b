"""What an export is asked to do with a ranker's features, and the stages that do it."""

import dataclasses
import inspect
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from jaxship.capture import boundary, frameworks
from jaxship.capture.trace import Trace
from jaxship.core import Array, Notify, RequestSpec, TensorSpec, UsageError, dims, dtypes, specs, suggest
from jaxship.core.model import Model, Signature, all_signatures
from jaxship.core.names import DEFAULT_SIGNATURE, EXAMPLE_METHODS, EXAMPLES_SIGNATURE
from jaxship.features import parsing
from jaxship.features.lookup import Lookup
from jaxship.features.parsing import ExampleParser
from jaxship.features.stages import Chain, Keeping, LookedUp, Lookups, Returning, links
from jaxship.features.vocabulary import Vocabulary
from jaxship.formats.graph import INT32
from jaxship.lower.compiled import Interface, Stage
from jaxship.text.inputs import Tokenizing, takes_ids
from jaxship_versions.options import FeatureOptions


@dataclass(frozen=True)
class Features:
    """The `FeatureOptions`, with their files read. All but `tf_example` apply to every signature that they fit."""

    lookups: Mapping[str, Lookup] = field(default_factory=dict)
    """By input."""
    passed_through: Mapping[str, TensorSpec] = field(default_factory=dict)
    tf_example: bool = False
    layers: Mapping[str, Mapping[str, LookedUp]] = field(default_factory=dict)
    """By signature, the inputs that come from Keras's lookup layers."""

    @classmethod
    def of(cls, options: FeatureOptions) -> Self:
        files = options.vocabulary or {}
        passed = options.pass_through or {}
        if not isinstance(files, Mapping) or not all(isinstance(file, str | os.PathLike) for file in files.values()):
            raise UsageError('vocabularies are files by input, as in vocabulary={"city": "cities.txt"}')
        if not isinstance(passed, Mapping) or not all(isinstance(spec, str) for spec in passed.values()):
            raise UsageError('what passes through is given by name, as in pass_through={"key": "string[b]"}')
        if options.unknown_buckets is not None and not files:
            raise UsageError("--unknown-buckets needs a --vocabulary")

        read: dict[str, Vocabulary] = {}
        lookups = {}
        for name, file in files.items():
            real_path = os.path.realpath(os.path.expanduser(file))
            if real_path not in read:
                read[real_path] = Vocabulary.read(file)
            lookups[name] = Lookup(vocabulary=read[real_path], buckets=options.unknown_buckets or 1)
        passed_through = {name: specs.parse_spec(text) for name, text in passed.items()}
        for name, spec in passed_through.items():
            if not name or not dtypes.in_tensorflow(spec.dtype):
                raise UsageError(f"a signature cannot carry {name!r} as {spec}")
        return cls(lookups, passed_through, options.tf_example)

    def prepare(self, model: Model, notify: Notify, *, tokenizes: bool) -> tuple[dict[str, Signature], "Features"]:
        """The signatures to capture, and the features with those of Keras's layers."""
        signatures = {}
        layers = {}
        for name, signature in all_signatures(model).items():
            signatures[name], layers[name] = _without_lookup_layers(signature, notify)
            signatures[name] = self._on_ids(signatures[name])
        if self.tf_example:
            for name in (EXAMPLES_SIGNATURE, *EXAMPLE_METHODS):
                if name in (*signatures, *model.aliases):
                    raise UsageError(f"with --tf-example, the name {name!r} is that of a signature which takes records")
            signatures[EXAMPLES_SIGNATURE] = _for_records(signatures[DEFAULT_SIGNATURE], model, notify, tokenizes)
            layers[EXAMPLES_SIGNATURE] = layers[DEFAULT_SIGNATURE]
        return signatures, dataclasses.replace(self, layers=layers)

    def _on_ids(self, signature: Signature) -> Signature:
        """The signature with 32-bit ids for each input that has a vocabulary, and is declared as clients send it."""
        inputs = dict(signature.inputs)
        for name, declared in signature.inputs.items():
            if name in self.lookups and isinstance(declared, str):
                spec = specs.parse_spec(declared)
                if spec.dtype == dtypes.STRING:
                    inputs[name] = str(TensorSpec(INT32, spec.dims))
        return dataclasses.replace(signature, inputs=inputs)

    def takes_records(self, name: str) -> bool:
        """Whether a signature is the one that `tf_example` adds."""
        return self.tf_example and name == EXAMPLES_SIGNATURE

    def behind(self, trace: Trace, signature: Signature) -> Lookups | None:
        """The lookups between a preprocessor and the function: of inputs that the request does not have as ids."""
        sources = dict(self.layers.get(trace.name, {}))
        if signature.preprocess is not None:
            sent = getattr(signature.preprocess, "_request", None) or RequestSpec({})
            for name, lookup in self.lookups.items():
                is_sent_as_ids = name in sent.inputs and dtypes.is_integer(sent.inputs[name].dtype)
                if name in trace.inputs.request.inputs and not is_sent_as_ids:
                    sources.setdefault(name, LookedUp(name, lookup))
        return Lookups(trace.inputs.request, sources) if sources else None

    def around(self, interface: Interface, behind: Lookups | None, defaults: Mapping[str, object]) -> Interface:
        """An interface that has its processors or its tokenizer, with the features' stages around those."""
        before: list[Stage] = [stage for stage in (interface.pre, behind) if stage]
        after = interface.post

        def request() -> RequestSpec:
            return before[0].request if before else interface.trace.inputs.request

        sources = {}
        for name, lookup in self.lookups.items():
            if name in request().inputs and not (behind and behind.sources.get(name) == (name, lookup)):
                sources[name] = LookedUp(name, lookup)
        if sources:
            before.insert(0, Lookups(request(), sources))
        kept = self._kept(interface.trace.name, request())
        if kept:
            before.insert(0, Keeping(request(), kept))
            after = Chain([*links(after), Returning(interface.outputs, kept)], only_outputs=True)
        fixed = {}
        if self.takes_records(interface.trace.name):
            parser = _parser(interface, request(), before, defaults)
            fixed = {name: x for name, x in parser.constants.items() if all(name in each.passed for each in before)}
            before.insert(0, parser)
        if before == links(interface.pre):
            return interface
        chain = Chain(before)
        id_counts: dict[str, int] = {}
        for stage in before:
            if isinstance(stage, Lookups):
                id_counts |= {name: source.lookup.count for name, source in stage.sources.items()}
        return dataclasses.replace(
            interface, pre=chain, post=after, fixed=fixed, pre_fits=chain.results_fit, id_counts=id_counts
        )

    def _kept(self, signature: str, request: RequestSpec) -> dict[str, TensorSpec]:
        """What passes through a signature. One beside the model's own must have the dimensions."""
        if signature == DEFAULT_SIGNATURE or self.takes_records(signature):
            return dict(self.passed_through)
        variables = set(request.variables)
        return {name: spec for name, spec in self.passed_through.items() if variables.issuperset(spec.variables)}

    def signature_defaults(self, interface: Interface, defaults: Mapping[str, object]) -> Mapping[str, object]:
        """Those of a signature's defaults that are for whole inputs, and not for the features of records."""
        if self.takes_records(interface.trace.name):
            return {}
        if not self.tf_example or interface.trace.name != DEFAULT_SIGNATURE:
            return defaults
        inputs = interface.request.inputs
        return {name: value for name, value in defaults.items() if name not in inputs or not inputs[name].variables}

    def require_used(self, interfaces: Mapping[str, Interface]) -> None:
        """Refuse a vocabulary for an input that no signature has."""
        inputs: set[str] = set()
        used: set[str] = set()
        for interface in interfaces.values():
            inputs.update(interface.request.inputs)
            for stage in links(interface.pre):
                if isinstance(stage, Lookups):
                    used.update(stage.sources)
        for name in self.lookups:
            if name not in used:
                raise UsageError(f"there is a vocabulary for {name!r}, but no such input{suggest(name, inputs)}")


def _without_lookup_layers(signature: Signature, notify: Notify) -> tuple[Signature, dict[str, LookedUp]]:
    model = signature.fn
    if inspect.ismethod(model) and model.__name__ in ("__call__", "call"):
        model = model.__self__
    if not isinstance(model, getattr(sys.modules.get("keras"), "Layer", ())):
        return signature, {}
    from jaxship.features import keras_layers  # It imports Keras.

    return keras_layers.cut(signature, model, notify)


def _for_records(signature: Signature, model: Model, notify: Notify, tokenizes: bool) -> Signature:
    """The model's own signature, in which a feature of variable length may be empty unless a constraint forbids it."""
    if signature.preprocess is not None:
        return signature
    declared = signature.inputs or frameworks.own_inputs(signature.fn, model.params, notify)
    request = boundary.parse_inputs(declared, signature.constraints, half_io=False).request
    not_lengths = set(dims.variables(parsing.rows_of(request)))
    for name, spec in request.inputs.items():
        if tokenizes and takes_ids(RequestSpec({name: spec})):
            not_lengths.update(spec.variables)

    constraints = [str(constraint) for constraint in dims.parse_constraints(signature.constraints)]
    for name in request.variables:
        allows_zero = all(constraint.holds({name: 0}) for constraint in parsing.own_constraints(request, name))
        if name not in not_lengths and allows_zero:
            constraints.append(f"{name} >= 0")
    return dataclasses.replace(signature, inputs=declared, constraints=constraints)


def _parser(
    interface: Interface, request: RequestSpec, stages: list[Stage], defaults: Mapping[str, object]
) -> ExampleParser:
    """The stage that parses records for these `stages`, which take `request`."""
    fillings: dict[str, Array] = {}
    for stage in stages:
        if isinstance(stage, Lookups):  # Padding is looked up too, and an unknown value may fail its request.
            fillings |= {sent: each.samples(1)[0] for sent, each in stage.sources.values() if not each.buckets}
    parser = ExampleParser(request, defaults, fillings)
    if parser.ragged and interface.pre and not isinstance(interface.pre, Tokenizing):
        raise UsageError(
            f"a preprocessor would see the padding along {parser.ragged[0]}, so records could affect each other",
            fix="give its inputs fixed lengths, or leave out --tf-example and parse the records in it",
        )
    return parser
