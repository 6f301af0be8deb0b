"""The stage that turns outputs into strings: ids into text, and indices into labels."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxship.core import Array, RequestSpec, TensorSpec, UsageError, names
from jaxship.core.problems import Problem, problem
from jaxship.formats.graph import INT, INT32, STRING, Tensor
from jaxship.formats.meta_graph import MetaGraph
from jaxship.formats.tokenizer.library import TokenizerFile
from jaxship.hlo.gate import tensorflow_ops
from jaxship.text import decoders
from jaxship.text.characters import Unsupported
from jaxship_versions import Target


class Naming:
    """A `Stage` that gives some of the function's `outputs` as `labels`, and those in `decoded` as text.

    An index that has no label, and an id that has no token, give nothing. A text stops before its `end_token`,
    unless the row starts with that special token, as BART's and GPT-2's rows do.
    """

    def __init__(
        self,
        outputs: Mapping[str, TensorSpec],
        labels: Mapping[str, Sequence[str]],
        decoded: Sequence[str],
        file: TokenizerFile | None,
        end_token: str | None,
    ) -> None:
        self.request = RequestSpec(outputs)
        self.assets: dict[str, bytes] = {}
        self.passed: list[str] = []
        self.ragged: list[str] = []
        self.decoded = decoded
        self.outputs = _named_outputs(outputs, list(labels), decoded)
        self.end = _end_id(file, end_token) if file and decoded else None
        """The id that ends a text, if there is one."""
        self._file = file
        self._end_may_start = bool(file and self.end is not None and not file.library.decode([self.end]))
        # Left padding with the end token comes before the start.
        self._end_may_pad = bool(file and file.padding.get("direction") == "Left" and file.pad_id == self.end)
        self._labels = {name: [label.encode() for label in each] for name, each in labels.items()}

    @functools.cached_property
    def _decoder(self) -> decoders.Decoder:
        assert self._file
        return decoders.Decoder(self._file)

    def _row_sizes(self, name: str, given: Mapping[str, object]) -> str | None:
        """The key of each row's own length, if that is what the last axis of a decoded output has."""
        key = names.row_sizes(str(self.request.inputs[name].dims[-1]))
        return key if key in given else None

    def problems(self, target: Target) -> list[Problem]:
        """What keeps the stage from running on `target`: the decoder, or an operation."""
        meta = MetaGraph(target.graph_def_version)
        try:
            self.add_to(meta, {name: name for name in self.outputs}, [])
        except Unsupported as error:
            return [problem("tokenizer", error.part)]
        return tensorflow_ops.problems(meta.graph.proto.node, (), target)

    def add_to(self, meta: MetaGraph, tensors: Mapping[str, str], after: list[str]) -> dict[str, str]:
        """Add the stage to the graph. Returns the signature's outputs."""
        host = meta.graph.host
        results = {name: tensors[name] for name in self.outputs}
        for name in (*self._labels, *self.decoded):
            indices = host.tensor(tensors[name], self.request.inputs[name].dtype).cast(INT)
            labels = self._labels.get(name)
            if labels:
                results[name] = host.constant([*labels, b""])[_in_range_or(indices, len(labels))].name
                continue
            key = self._row_sizes(name, tensors)
            if key:
                row_shape = [-1] + [1] * (len(self.request.inputs[name].dims) - 1)
                sizes = host.tensor(tensors[key], INT32).cast(INT).reshape(*row_shape)
                indices = (_columns(indices) < sizes).where(indices, -1)
            results[name] = self._text(indices).name
        return results

    def _text(self, ids: Tensor) -> Tensor:
        """Each row of ids as one string."""
        nothing = self._decoder.nothing
        if self.end is not None:
            is_end = ids.equals(self.end)
            if self._end_may_start and self._end_may_pad:
                is_end = is_end & ((~is_end).cast(INT).running_sum(-1) > 0)
            elif self._end_may_start:
                is_end = is_end & (_columns(ids) > 0)
            has_ended = is_end.cast(INT).running_sum(-1) > 0
            ids = has_ended.where(nothing, ids)
        return self._decoder.texts(_in_range_or(ids, nothing))

    def call(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The signature's outputs for those of the function, with text from the tokenizer's own library."""
        results = {name: arrays[name] for name in self.outputs}
        for name, labels in self._labels.items():
            indices = arrays[name]
            found = [labels[index] if 0 <= index < len(labels) else b"" for index in indices.ravel().tolist()]
            results[name] = np.array(found, STRING).reshape(indices.shape)
        for name in self.decoded:
            ids = arrays[name]
            shape = ids.shape[:-1]
            key = self._row_sizes(name, arrays)
            texts = []
            for place in np.ndindex(shape):
                length = arrays[key][place[0]] if key else None
                texts.append(self._library_text(ids[place][:length].tolist()))
            results[name] = np.array(texts, STRING).reshape(shape)
        return results

    def _library_text(self, row: list[int]) -> bytes:
        assert self._file
        if self._end_may_start and row[:1] == [self.end]:
            row = row[1:]
            while self._end_may_pad and row[:1] == [self.end]:
                row = row[1:]
        if self.end in row:
            row = row[: row.index(self.end)]
        text = self._file.library.decode(row)
        for spaced in decoders.cleaned_up(self._file):
            text = text.replace(spaced, spaced.strip())
        return text.encode()


def _columns(ids: Tensor) -> Tensor:
    """For each element, its place along the last axis."""
    return (ids * 0 + 1).running_sum(-1, exclusive=True)


def _named_outputs(
    outputs: Mapping[str, TensorSpec], labelled: Sequence[str], decoded: Sequence[str]
) -> dict[str, TensorSpec]:
    """The outputs, with strings in place of those that are labelled or decoded. A text stands for a row of ids."""
    named = dict(outputs)
    for name in (*labelled, *decoded):
        spec = outputs[name]
        cannot_be_decoded = name in labelled or not spec.dims
        if spec.dtype.kind not in "iub" or (name in decoded and cannot_be_decoded):
            raise UsageError(f"output {name!r} is {spec}; labels need indices, and text needs rows of ids")
        named[name] = TensorSpec(STRING, spec.dims[:-1] if name in decoded else spec.dims)
    return named


def _end_id(file: TokenizerFile, end_token: str | None) -> int | None:
    if end_token is None:
        return file.id_of("eos")
    found = file.library.vocabulary.get(end_token)
    if found is None:
        raise UsageError(f"the tokenizer has no token {end_token!r} to end on")
    return found


def _in_range_or(indices: Tensor, count: int) -> Tensor:
    """The indices, with `count` in place of each that is negative or larger."""
    return (indices < 0).where(count, indices.at_most(count))
