"""The graph of a compiled model. Each signature goes from its inputs, through its stages and module, to its outputs."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxship.core.names import EXAMPLES_SIGNATURE, row_sizes, seeded_signature
from jaxship.formats.graph import INT32, Graph
from jaxship.formats.meta_graph import MetaGraph
from jaxship.graph.calls import Module, Serving
from jaxship.graph.requests import Request
from jaxship.lower.compiled import Compiled, Entry
from jaxship_versions import SHAPE_CHECK, Stamp


def graph_bytes(compiled: Compiled, serving: Mapping[str, Serving], methods: Mapping[str, Mapping[str, str]]) -> bytes:
    """The content of a compiled model's `saved_model.pb`. `methods` has the outputs of `regress` and `classify`."""
    stamp = compiled.settings.stamp
    meta = MetaGraph(compiled.settings.target.graph_def_version)
    sources = {variable.name: variable.source for variable in compiled.variables.values()}
    by_name = meta.add_variables(sources, on_host={compiled.variables[table].name for table in compiled.host_tables})
    stored = {source: by_name[variable.name] for source, variable in compiled.variables.items()}
    for name, entry in compiled.entries.items():
        module = Module(meta.graph, entry, serving[name], stored, compiled.settings)
        _add_signature(meta, name, entry, module, stamp)
        inner_name = serving[name].inner_name
        if inner_name:
            fresh_key = entry.fresh_key if entry.bare_name else None
            bare = dataclasses.replace(entry, pre=None, post=None, defaults=entry.bare_defaults, fresh_key=fresh_key)
            _add_signature(meta, inner_name, bare, module, stamp)
    meta.name_outputs()

    for name, entry in compiled.entries.items():
        _hide_fresh_key(meta, name, entry)
    for alias, name in compiled.aliases.items():
        meta.add_alias(alias, name)
    for method, outputs in methods.items():
        meta.add_method(method, EXAMPLES_SIGNATURE, outputs)
    return meta.serialize()


def _add_signature(meta: MetaGraph, name: str, entry: Entry, module: Module, stamp: Stamp) -> None:
    inputs, checks = _add_inputs(meta, name, entry, stamp)
    request = _checked_request(meta.graph, entry, inputs, checks, stamp)
    ragged = {each: meta.graph.host.tensor(inputs[row_sizes(each)], INT32) for each in entry.ragged}
    results = module.call(name, request, ragged)
    outputs = {key: result.name for key, result in zip(entry.trace.outputs, results)}
    if entry.post:
        outputs = entry.post.add_to(meta, entry.for_the_response(outputs, inputs), [])
    for key, spec in entry.outputs.items():
        meta.add_output(name, key, spec, outputs[key])


def _add_inputs(meta: MetaGraph, name: str, entry: Entry, stamp: Stamp) -> tuple[dict[str, str], list[str]]:
    """Declare what the client sends. Returns that, or what the preprocessor makes of it after the checks returned."""
    sent = {}
    for key, spec in entry.request.inputs.items():
        if key == entry.fresh_key:
            sent[key] = meta.add_random_input(name, key, spec)
        else:
            sent[key] = meta.add_input(name, key, spec, entry.defaults.get(key))
    if not entry.pre:
        return sent, []
    request = Request(meta.graph, entry.request, sent)
    if not stamp.disables(SHAPE_CHECK):
        request.check_shapes()
    return entry.pre.add_to(meta, sent, request.checks), request.checks


def _checked_request(graph: Graph, entry: Entry, inputs: Mapping[str, str], checks: list[str], stamp: Stamp) -> Request:
    """The function's inputs, with their shapes checked, in the types that the module takes."""
    request = Request(graph, entry.trace.inputs.request, inputs)
    if entry.pre and entry.pre_fits:
        request.id_counts = entry.id_counts
        request.checks = checks
    elif not stamp.disables(SHAPE_CHECK):
        request.check_shapes()
    for leaf in entry.trace.inputs.leaves:
        limit = leaf.dtype if isinstance(leaf.dtype, np.dtype) else leaf.spec.dtype
        request.narrow(leaf.name, leaf.argument_dtype, limit)
    return request


def _hide_fresh_key(meta: MetaGraph, name: str, entry: Entry) -> None:
    """A key that the graph draws is an input only of a second signature, for clients that want to repeat an answer."""
    if entry.fresh_key is None:
        return
    meta.add_alias(seeded_signature(name), name)
    meta.hide_input(name, entry.fresh_key)
    if entry.bare_name:
        meta.hide_input(entry.bare_name, entry.fresh_key)
