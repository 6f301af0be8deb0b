"""The first half of the way: capture, run the passes, lower, rewrite and judge."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxship import passes
from jaxship.capture import attention, failures
from jaxship.capture.trace import Trace, capture
from jaxship.core import JaxshipError, Notify, Source, TensorSpec, UsageError
from jaxship.core.model import Model, Signature, all_signatures
from jaxship.core.names import DEFAULT_SIGNATURE, EXAMPLES_SIGNATURE
from jaxship.core.options import CompileOptions
from jaxship.core.problems import Refusal
from jaxship.graph.fetching import require_rules
from jaxship.hlo.gate.findings import Candidate
from jaxship.ir.records import Program
from jaxship.jax_compat import exports, self_check
from jaxship.lower import program
from jaxship.lower.compiled import Compiled, Convention, Entry, Interface, Padding
from jaxship.passes import Transformed, hosting, joining, masking
from jaxship.passes.hosting import Fetching
from jaxship.passes.variables import Variable
from jaxship.pipeline import fusing, interfaces
from jaxship.pipeline.dump import Dump
from jaxship.pipeline.features import Features
from jaxship.pipeline.text import Text, TextStages
from jaxship.plans import padding
from jaxship_versions import Settings, Target, settings


class _Job(NamedTuple):
    """What is compiled."""

    model: Model
    signatures: Mapping[str, Signature]
    """The model's own as JAX can trace them, and any that the features add."""
    text: Text
    features: Features


def resolve_settings(**given: Any) -> Settings:
    """The settings for lowering in this process, where JAX's own version flags count."""
    return settings.resolve(**given, jax_flags=exports.version_flags())


def compile_model(
    model: Model, options: CompileOptions, notify: Notify, text: Text | None = None, features: Features | None = None
) -> Compiled:
    """Compile every signature of a model for the target, or raise `Refusal` with the problems of all of them.

    A signature that JAX traces but cannot lower is captured again in the next way. If no way is left, the error
    explains its first failure.
    """
    self_check.run(notify)
    text = text or Text()
    signatures, features = (features or Features()).prepare(model, notify, tokenizes=bool(text.tokenizer))
    if not options.joins and any(features.layers.values()):
        raise UsageError("Keras's lookup layers need the graph of a SavedModel", fix="export it as one")
    job = _Job(model, signatures, text, features)
    spent = Counter[str]()
    first_failures: dict[str, program.Unlowerable] = {}
    while True:
        try:
            return _compile(job, options, notify, spent)
        except program.Unlowerable as failure:
            name = failure.trace.name
            spent[name] += 1
            first_failures.setdefault(name, failure)
        except JaxshipError as error:
            if not first_failures or isinstance(error, Refusal | UsageError):
                raise
            break
        except failures.OutOfWays:
            break
    raise first_failures[name].explained() from first_failures[name].__cause__


def _compile(job: _Job, options: CompileOptions, notify: Notify, spent: Mapping[str, int]) -> Compiled:
    """One attempt. `spent` counts, for each signature, the ways of capturing it that could not be lowered."""
    model, signatures, _, features = job
    dump = Dump(options.dump)
    dump.start()

    with attention.standing_in(fused=fusing.fuses_attention(options, notify)):
        captured = capture(
            signatures, model.params, notify, half_io=options.half_io, buckets=options.buckets, spent=spent
        )
    options.buckets.validate([trace.inputs.request for trace in captured.traces.values()])
    text_stages = _text_stages(job, captured.traces)
    hosted = hosting.split(captured, options)
    transformed = passes.transform(hosted.captured, options, notify, dump.program)

    entries = {}
    for name, signature in signatures.items():
        computed_dtypes = transformed.captured.traces[name].computed_dtypes
        trace = dataclasses.replace(captured.traces[name], computed_dtypes=computed_dtypes)
        interface = interfaces.build(trace, signature, text_stages[name], features, options.fresh_key)
        entries[name] = _lower_and_judge(interface, hosted.fetching.get(name), transformed, options, dump)
        require_rules(entries[name])
    features.require_used(entries)
    _require_no_problems(entries, options.settings.target)

    applied = [hosting.NAME] if hosted.fetching else []
    applied += transformed.passes
    if any(entry.padding.region is not transformed.regions[name] for name, entry in entries.items()):
        applied.append(masking.NAME)
    if any(entry.convention.region is not entry.padding.region for entry in entries.values()):
        applied.append(joining.NAME)
    for entry in entries.values():
        applied += entry.judged.rewrites
        for notice in entry.judged.notices:
            notify(notice)
    for trace in captured.traces.values():
        _report_fixed_sizes(trace, notify)
    interfaces.require_fresh_key(options.fresh_key, entries, model.aliases)
    return Compiled(
        settings=options.settings,
        entries=entries,
        variables=_with_tables(transformed.variables, hosted.variables),
        originals=captured.originals,
        passes=tuple(dict.fromkeys(applied)),
        aliases=model.aliases,
        approximate=transformed.approximate or hosted.approximate,
    )


def _with_tables(variables: Mapping[Source, Variable], tables: Mapping[Source, Variable]) -> dict[Source, Variable]:
    """The modules' variables and the host's, under distinct names."""
    joined = dict(variables)
    taken = {variable.name for variable in variables.values()}
    for source, table in tables.items():
        while table.name in taken:
            table = dataclasses.replace(table, name=f"{table.name}~host")
        taken.add(table.name)
        joined[source] = table
    return joined


def _text_stages(job: _Job, traces: Mapping[str, Trace]) -> dict[str, TextStages]:
    """What each signature does with text. The one that takes records does as the default one, and has no twin."""
    aliases = job.model.aliases
    stages = job.text.stages({name: traces[name] for name in all_signatures(job.model)}, aliases)
    if job.features.tf_example:
        of_records = job.text.stages({**traces, DEFAULT_SIGNATURE: traces[EXAMPLES_SIGNATURE]}, aliases)
        stages[EXAMPLES_SIGNATURE] = dataclasses.replace(of_records[DEFAULT_SIGNATURE], ids_signature=None)
    return stages


def _lower_and_judge(
    interface: Interface, fetching: Fetching | None, transformed: Transformed, options: CompileOptions, dump: Dump
) -> Entry:
    """A signature with its module, which is masked for whatever can be padded."""
    name = interface.trace.name
    target = options.settings.target
    region = transformed.regions[name]
    of_the_module = dataclasses.replace(interface, trace=fetching.trace) if fetching else interface
    padded = padding.plan(of_the_module, region, options)
    convention = _convention(of_the_module.trace, padded, joins=options.joins)
    for stage, before, after in (
        (masking.NAME, region, padded.region),
        (joining.NAME, padded.region, convention.region),
    ):
        if after is not before:
            dump.program(stage, Program({name: after}, lambda source: transformed.variables[source].name))

    lowered = program.lower(interface.trace, convention.region, transformed.variables, options)
    candidate = Candidate(lowered.module(), options.settings.stamp)
    dump.module(name, "lower", candidate.module)
    judged = program.finish(candidate, target, lowered.applied, functools.partial(dump.module, name, "rewrite"))
    dump.judgement(name, target.name, judged.problems)
    return Entry(
        **vars(interface),
        region=fetching.whole(region) if fetching else region,
        fetching=fetching,
        padding=padded,
        convention=convention,
        lowered=lowered,
        judged=judged,
    )


def _convention(trace: Trace, padded: Padding, *, joins: bool) -> Convention:
    specs = [TensorSpec(leaf.argument_dtype, leaf.spec.dims) for leaf in trace.inputs.leaves]
    size_spec = TensorSpec(np.dtype(np.int32), (padded.rows,) if padded.rows else ())
    arguments = joining.groups(specs + [size_spec] * len(padded.true_sizes), joins=joins)
    results = joining.groups(list(trace.outputs.values()), joins=joins)
    return Convention(joining.join(padded.region, arguments, results), arguments, results)


def _require_no_problems(entries: Mapping[str, Entry], target: Target) -> None:
    """Refuse the model if the target cannot run a module, or a stage around one."""
    problems = []
    for name, entry in entries.items():
        found = list(entry.judged.problems)
        for stage in entry.stages:
            found += stage.problems(target)
        problems += [dataclasses.replace(problem, signature=name) for problem in found]
    if problems:
        raise Refusal(target.name, problems)


def _report_fixed_sizes(trace: Trace, notify: Notify) -> None:
    if trace.plan:
        notify(f"JAX cannot trace signature {trace.name!r} symbolically, so it is {trace.plan}")
