"""The package stage: a checked model becomes an artifact, with its graph, variables, warmup requests and probes."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from jaxship.analysis import indexing
from jaxship.checks import tokenizing
from jaxship.core import DEFAULT_SIGNATURE, Array, Notify, samples
from jaxship.core.buckets import MAX_WARMUP_RECORDS, Buckets, require_few_warmups
from jaxship.core.dims import Dim
from jaxship.core.notices import log
from jaxship.core.options import CompileOptions
from jaxship.features.stages import Chain, Lookups, links
from jaxship.formats import bundle, layout, records
from jaxship.formats.manifest import MASKED, PROVED, LookupInfo, Manifest, SignatureInfo, StampInfo
from jaxship.formats.records import Probe
from jaxship.formats.storage.folder import Chunks
from jaxship.graph import shape_limit, signatures
from jaxship.graph.batching.queues import Queues
from jaxship.graph.calls import Serving
from jaxship.lower.compiled import Compiled, Entry
from jaxship.pipeline import example_methods, fresh_keys
from jaxship.pipeline.checking import Checked
from jaxship.pipeline.publishing import Artifact, Release
from jaxship.plans import batching, buckets, padding, warmup
from jaxship.plans.warmup import Warmup
from jaxship.reference import probes
from jaxship.reference.trials import Trials
from jaxship.text.inputs import TEXT, Tokenizing
from jaxship_versions import Target
from jaxship_versions.options import ExportOptions


@dataclass(frozen=True)
class _SignaturePlan:
    """How one signature is padded, batched and warmed."""

    trials: Trials
    buckets: Buckets
    queues: Queues | None
    warmup: Warmup
    index_ranges: dict[str, list[tuple[int, Dim]]]
    """The ranges in which the JAX function's inputs are used as indices."""

    @property
    def inner_name(self) -> str | None:
        """The name of the signature that skips this one's processors, if it has or needs one.

        Warmup uses it where the processors take no synthetic request, and drift is measured on indices through it.
        """
        entry = self.trials.entry
        if entry.bare_name or self.warmup.skips_stages or (entry.pre and self.index_ranges):
            return warmup.inner_name(entry)
        return None

    @property
    def synthetic(self) -> Trials:
        """The trials that answer synthetic requests: without the processors, if those take none."""
        if self.warmup.template is None:
            return self.trials.without_stages(warmup.inner_name(self.trials.entry))
        return self.trials


@dataclass(frozen=True)
class _Plan:
    """How the whole model is served."""

    signatures: Mapping[str, _SignaturePlan]
    batching_note: str
    """Why requests are merged or are not, for the manifest."""


def package(
    checked: Checked, compile_options: CompileOptions, release: Release, options: ExportOptions, notify: Notify
) -> Artifact:
    """Plan how the model is served, and describe its files. Their bytes are made when they are written."""
    compiled = checked.compiled
    entries = compiled.entries
    target = compiled.settings.target
    for trials in checked.trials.values():
        tokenizing.require_exact(*_from_the_tokenizer(trials), target, release.judge(target))
    plan = _plan(checked, compile_options, options, notify)

    stored_probes: list[Probe] = []
    private_probes: list[Probe] = []
    infos: dict[str, SignatureInfo] = {}
    for signature in plan.signatures.values():
        made = _probes(signature, options, notify) if release.runtime else probes.Probes()
        stored_probes += made.stored
        private_probes += made.private
        infos |= _signature_infos(signature, made.stored, compiled)

    stored_probes = list(example_methods.with_requests(stored_probes, example_methods.find(entries)))

    drift = {}
    if compiled.approximate:
        drift = _drift(checked.trials, stored_probes)
    return Artifact(
        target=target,
        stamp=compiled.settings.stamp,
        passes=compiled.passes,
        manifest=_manifest(compiled, infos, plan),
        files=_files(checked, plan, stored_probes),
        weight_bytes=sum(variable.nbytes for variable in checked.variables.values()),
        probes=fresh_keys.probes([*private_probes, *stored_probes], entries),
        drift=drift,
        sources=list(compiled.originals),
        examples=fresh_keys.probes(_examples(checked), entries),
    )


def _from_the_tokenizer(trials: Trials) -> tuple[Entry, Sequence[Mapping[str, Array]]]:
    """A signature and its examples, without the stages before its tokenizer."""
    stages = links(trials.entry.pre)
    if len(stages) < 2 or not isinstance(stages[-1], Tokenizing):
        return trials.entry, trials.examples
    earlier = Chain(stages[:-1])
    examples = []
    for example in trials.examples:
        arrays = earlier.call(example)
        examples.append({name: arrays[name] for name in stages[-1].request.inputs})
    decoder = next(iter(links(trials.entry.post)), None)
    return dataclasses.replace(trials.entry, pre=stages[-1], post=decoder), examples


def _plan(checked: Checked, compile_options: CompileOptions, options: ExportOptions, notify: Notify) -> _Plan:
    most_shapes = MAX_WARMUP_RECORDS // len(checked.trials) - 1  # One more may be sent through a preprocessor.
    plans = {}
    reasons = []
    for name, trials in checked.trials.items():
        entry = trials.entry
        chosen = Buckets()
        if compile_options.pads:
            request = entry.trace.inputs.request
            examples = [samples.sizes_of(trials.preprocessed(example), request) for example in trials.given]
            chosen = buckets.choose(entry, compile_options.buckets, examples, most_shapes)
            _report_unpadded(entry, compile_options.settings.target, notify)
        queues = batching.queues(entry, chosen)
        if isinstance(queues, str):
            reasons.append(f"signature {name!r} {queues}")

        warmup_plan = warmup.plan(trials, chosen, store_examples=options.store_examples)
        if warmup_plan.template is None:
            notify(
                f"the processors of signature {name!r} take no synthetic request, so only the function between them "
                "is warmed; to warm them too, pass an --example and --store-examples"
            )
        plans[name] = _SignaturePlan(
            trials=trials,
            buckets=chosen,
            queues=None if isinstance(queues, str) else dataclasses.replace(queues, early_requests=warmup_plan.count),
            warmup=warmup_plan,
            index_ranges=indexing.index_ranges(entry.trace),
        )
    require_few_warmups(sum(each.warmup.count for each in plans.values()))
    if not options.batching:
        return _Plan(plans, "turned off at export")
    for reason in reasons if compile_options.buckets.edges else ():
        notify(f"requests are not batched: {reason}")
    return _Plan(plans, "; ".join(reasons) or batching.ENABLED)


def _report_unpadded(entry: Entry, target: Target, notify: Notify) -> None:
    for name, obstacle in entry.padding.obstacles.items():
        notify(
            f"signature {entry.trace.name!r} has no buckets for {name}, because {padding.described(obstacle)}. "
            "Each new size compiles while its client waits, for about a second on a CPU and five on a GPU, and stays "
            f"in the server's memory; after {shape_limit.most_shapes(target):,} shapes, new ones are refused"
        )


def _probes(plan: _SignaturePlan, options: ExportOptions, notify: Notify) -> probes.Probes:
    """The probes of a signature, and of the public one that skips its stages."""
    made = probes.make(plan.trials, plan.synthetic, plan.buckets, notify, store_examples=options.store_examples)
    bare_name = plan.trials.entry.bare_name
    if bare_name is None or plan.synthetic is not plan.trials:
        return made
    bare = probes.without_stages(plan.trials.without_stages(bare_name), plan.buckets)
    return dataclasses.replace(made, stored=[*made.stored, *bare])


def _examples(checked: Checked) -> list[Probe]:
    """The user's examples, each addressed to a signature that it fits."""
    examples = []
    for name, trials in checked.trials.items():
        for arrays in trials.given:
            examples.append(Probe(name, arrays))
    return examples


def _files(checked: Checked, plan: _Plan, stored_probes: Sequence[Probe]) -> dict[str, Chunks]:
    """Every file but the manifest, in the order in which they are written."""
    compiled = checked.compiled
    serving = {}
    for name, signature in plan.signatures.items():
        serving[name] = Serving(signature.buckets, signature.queues, signature.inner_name)
    has_queues = any(signature.queues for signature in plan.signatures.values())
    warmup_plans = [signature.warmup for signature in plan.signatures.values()]
    warmups = warmup.requests(warmup_plans, compiled.settings.stamp, has_queues=has_queues)
    methods = example_methods.find(compiled.entries)
    warmups = itertools.islice(example_methods.with_requests(warmups, methods), MAX_WARMUP_RECORDS)
    files: dict[str, Chunks] = {
        layout.WARMUP: records.encode(fresh_keys.warmups(warmups, compiled.entries)),
        layout.GRAPH: [signatures.graph_bytes(compiled, serving, methods)],
    }
    for entry in compiled.entries.values():
        for stage in entry.stages:
            for name, content in stage.assets.items():
                files[f"assets/{name}"] = [content]
    variables = {compiled.variables[source].name: values for source, values in checked.variables.items()}
    files |= bundle.files(variables)
    if stored_probes:
        files[layout.PROBES] = records.encode(fresh_keys.probes(stored_probes, compiled.entries))
    return files


def _drift(trials_by_signature: Mapping[str, Trials], stored_probes: Sequence[Probe]) -> dict[str, float]:
    """For each output, what narrower weights or products cost: on the examples, or else on the probes."""
    has_examples = any(trials.given for trials in trials_by_signature.values())
    if not has_examples and not stored_probes:
        log("give --example inputs or --verify, to measure how far the answers drift from the original's")
    drift: dict[str, float] = {}
    for name, trials in trials_by_signature.items():
        probe_requests = [probe.inputs for probe in stored_probes if probe.signature == name]
        requests = trials.given if has_examples else probe_requests
        for request in requests:
            for output, error in trials.cost_of_narrowing(request).items():
                key = output if name == DEFAULT_SIGNATURE else f"{name}/{output}"
                drift[key] = max(error, drift.get(key, 0.0))
    return drift


def _manifest(compiled: Compiled, infos: Mapping[str, SignatureInfo], plan: _Plan) -> Manifest:
    infos = example_methods.signatures(infos, example_methods.find(compiled.entries))
    return Manifest(
        target=compiled.settings.target.name,
        stamp=StampInfo.of(compiled.settings.stamp),
        passes=compiled.passes,
        signatures=fresh_keys.signatures(infos, compiled.entries),
        aliases=dict(compiled.aliases),
        batching=plan.batching_note,
    )


def _signature_infos(plan: _SignaturePlan, stored: Sequence[Probe], compiled: Compiled) -> dict[str, SignatureInfo]:
    """The manifest's records of a signature, and of the one that skips its processors."""
    own = plan.trials.entry
    verdicts = {name: MASKED if _is_masked(own, name) else PROVED for name in plan.buckets.edges}
    warm_shapes = plan.buckets.combinations(own.trace.inputs.request, {})
    largest_bytes = max(map(plan.trials.reference.footprint.largest_bytes, warm_shapes), default=None)
    tables = own.fetching.host.sources() if own.fetching else []

    def describe(trials: Trials) -> SignatureInfo:
        entry = trials.entry
        tolerances = trials.tolerances([probe for probe in stored if probe.signature == trials.name])
        return SignatureInfo.of(
            entry.request,
            entry.outputs,
            entry.defaults,
            buckets={name: list(edges) for name, edges in plan.buckets.edges.items()},
            overflow={name: list(sizes) for name, sizes in plan.buckets.overflow.items() if sizes},
            largest_bytes=largest_bytes,
            unpadded={name: padding.described(obstacle) for name, obstacle in own.padding.obstacles.items()},
            tolerances=tolerances,
            gpu_tolerances=trials.gpu_tolerances(tolerances),
            padding=verdicts,
            tokenized=any(isinstance(stage, Tokenizing) for stage in links(entry.pre)) and TEXT in entry.request.inputs,
            lookups=_lookup_infos(entry),
            host_weights=[compiled.variables[table].name for table in tables],
            batched=plan.queues.dimension if plan.queues else None,
            index_ranges={} if entry.pre else plan.index_ranges,
        )

    outer = msgspec.structs.replace(describe(plan.trials), takes_synthetic=plan.warmup.template is not None)
    infos = {plan.trials.name: outer}
    if plan.inner_name:
        infos[plan.inner_name] = describe(plan.trials.without_stages(plan.inner_name))
    return infos


def _lookup_infos(entry: Entry) -> dict[str, LookupInfo]:
    infos = {}
    for stage in links(entry.pre):
        if isinstance(stage, Lookups):
            for name, (sent, lookup) in stage.sources.items():
                file = None if lookup.vocabulary is None else lookup.vocabulary.filename
                infos[name] = LookupInfo(sent, file, lookup.rule)
    return infos


def _is_masked(entry: Entry, name: str) -> bool:
    return not entry.trace.inputs.request.tied_to(name).isdisjoint(entry.padding.true_sizes)
