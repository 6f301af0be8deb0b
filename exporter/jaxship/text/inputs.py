"""The stage that takes text, and fills a function's ids, mask and token types."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np

from jaxship.core import Array, RequestSpec, TensorSpec, UsageError, dims, names
from jaxship.core.dims import Dim
from jaxship.core.problems import Problem, problem
from jaxship.formats.graph import INT32, STRING
from jaxship.formats.meta_graph import MetaGraph
from jaxship.formats.tokenizer.library import Encoded, TokenizerFile
from jaxship.hlo.gate import tensorflow_ops
from jaxship.text import rows
from jaxship.text.characters import Unsupported
from jaxship.text.encoder import Encoder
from jaxship_versions import Target

TEXT = "text"
PAIR = "text_pair"

_MAX_TOKENS = 2**20
_NO_TEXT = np.array([b""], STRING)
_UNFOLLOWED_FIX = "if it does not bear on the ids, take it out of a copy of the files; or else tokenize in the client"


Role: TypeAlias = Literal["ids", "mask", "types"]
"""What a tokenizer puts in one of the function's inputs."""

_ROLES_BY_NAME: dict[str, Role] = {
    "ids": "ids",
    "input_ids": "ids",
    "mask": "mask",
    "attention_mask": "mask",
    "token_type_ids": "types",
}


class Tokenizing:
    """A `Stage` that tokenizes a text, or a pair of texts, for a function that takes `wanted`.

    `add_to` puts the tokenizer in a graph, and `call` gives the answer of the tokenizer's own library. `prefix` is put
    before each text. A function that `generates` answers the end of its text, so that is never cut off.
    """

    def __init__(
        self, file: TokenizerFile, wanted: RequestSpec, pairs: bool, prefix: str = "", generates: bool = False
    ) -> None:
        self.file = file
        self.outputs = wanted.inputs
        self.assets: dict[str, bytes] = {}
        self.texts = [TEXT, PAIR] if pairs else [TEXT]
        """The names of the inputs that hold text."""
        self.roles = _roles(wanted)
        """The role of each of the function's inputs that the tokenizer fills."""
        self.passed = [name for name in wanted.inputs if name not in self.roles]
        """The function's other inputs, which the client sends."""

        batch, length = _shape_of_rows(self.roles, wanted)
        self.request = self._client_request(wanted, batch, length)
        self.ragged: Sequence[str] = [] if isinstance(length, int) else [length]
        """The dimension along which each row has a size of its own, if the length is not fixed."""
        padding = file.padding
        from_the_left = file.truncation.get("direction") == "Left"
        self.layout = rows.Layout(
            widths=self._padded(_widths(length, wanted, file.truncation.get("max_length"))),
            prefix=prefix,
            pad_id=file.pad_id,
            pad_type=padding.get("pad_type_id", 0),
            pads_on_the_left=padding.get("direction") == "Left",
            truncates_from_the_left=from_the_left,
            may_truncate=from_the_left or not generates,
        )
        self._require_room_for_ids()

    def _padded(self, widths: Sequence[int]) -> list[int]:
        """The widths, with the padding that the files ask for, as far as the function's bound allows.

        A fixed length is there to make rows equally long. It is left out where a mask hides the padding after a text.
        """
        padding = self.file.padding
        strategy = padding.get("strategy")
        is_hidden = "mask" in self.roles.values() and padding.get("direction") != "Left"
        fixed = strategy["Fixed"] if isinstance(strategy, Mapping) and not is_hidden else 0
        multiple = padding.get("pad_to_multiple_of") or 1
        padded = []
        for count in range(len(widths)):
            size = max(count, fixed, 1)
            size += -size % multiple
            padded.append(widths[min(size, len(widths) - 1)])
        return padded

    def _client_request(self, wanted: RequestSpec, batch: Dim, length: Dim) -> RequestSpec:
        """The texts, and the inputs that pass through. A client cannot know the rows' length, so none may have it."""
        specs = dict.fromkeys(self.texts, TensorSpec(STRING, (batch,)))
        for name in self.passed:
            spec = wanted.inputs[name]
            if name in self.texts or set(dims.variables(length)) & set(spec.variables):
                raise UsageError(f"input {name!r} ({spec}) is not one that a tokenizer or a client can fill")
            specs[name] = spec
        known = set(RequestSpec(specs).variables)
        constraints = [constraint for constraint in wanted.constraints if known.issuperset(constraint.variables)]
        return RequestSpec(specs, tuple(constraints))

    def _require_room_for_ids(self) -> None:
        largest = max(self.file.library.vocabulary.values())
        for name, role in self.roles.items():
            dtype = self.outputs[name].dtype
            if role == "ids" and (dtype.kind not in "iu" or np.iinfo(dtype).max < largest):
                raise UsageError(f"input {name!r} is {dtype}, which cannot hold ids up to {largest}")

    def problems(self, target: Target) -> list[Problem]:
        """What keeps the stage from running on `target`: a setting or a part of the tokenizer, or an operation."""
        if self.file.unfollowed:
            return [problem("tokenizer", setting, fix=_UNFOLLOWED_FIX) for setting in self.file.unfollowed]
        meta = MetaGraph(target.graph_def_version)
        try:
            self.add_to(meta, {name: name for name in self.request.inputs}, [])
        except Unsupported as error:
            return [problem("tokenizer", error.part)]
        return tensorflow_ops.problems(meta.graph.proto.node, (), target)

    def add_to(self, meta: MetaGraph, tensors: Mapping[str, str], after: list[str]) -> dict[str, str]:
        """Add the tokenizer to the graph, to run once the nodes `after` have. Returns the function's inputs."""
        parts = self.file.parts
        widest = self.layout.bound
        own_tokens = rows.count_own_tokens(rows.template_of(parts, len(self.texts)))
        if own_tokens >= widest:
            raise UsageError(f"rows of {widest} have no room for text beside the tokenizer's own {own_tokens} tokens")
        if self.layout.prefix and len(self.encode(dict.fromkeys(self.texts, _NO_TEXT))[0].ids) >= widest:
            raise UsageError(f"rows of {widest} have no room for text after the prefix {self.layout.prefix!r}")
        strategy = self.file.truncation.get("strategy", "LongestFirst")
        if strategy != "LongestFirst" and (strategy != "OnlyFirst" or PAIR in self.texts):
            raise Unsupported(f"the truncation {strategy}")
        texts = [meta.graph.host.tensor(tensors[name], STRING).after(*after) for name in self.texts]
        made = rows.rows_of(texts, parts, _encoder_of(self.file), self.layout)
        by_role = {"ids": made.ids, "mask": made.mask, "types": made.types}
        results = {names.row_sizes(dimension): made.sizes.cast(INT32).name for dimension in self.ragged}
        for name, spec in self.outputs.items():
            if name in self.roles:
                results[name] = by_role[self.roles[name]].cast(spec.dtype).name
            else:
                results[name] = tensors[name]
        return results

    def call(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The function's inputs for a request, by the tokenizer's own library."""
        layout = self.layout
        encodings = self.encode(arrays)
        if any(len(encoded.ids) > layout.bound for encoded in encodings):
            raise UsageError(f"a prompt has more than the {layout.bound} tokens that this model takes")
        sizes = [layout.widths[len(encoded.ids)] for encoded in encodings]
        shape = (len(sizes), max(sizes, default=layout.widths[0]))
        by_role = {
            "ids": np.full(shape, layout.pad_id),
            "mask": np.zeros(shape),
            "types": np.full(shape, layout.pad_type),
        }
        for row, (encoded, size) in enumerate(zip(encodings, sizes)):
            start = size - len(encoded.ids) if layout.pads_on_the_left else 0
            columns = slice(start, start + len(encoded.ids))
            by_role["ids"][row, columns] = encoded.ids
            by_role["mask"][row, columns] = 1
            by_role["types"][row, columns] = encoded.types

        results = {names.row_sizes(dimension): np.array(sizes, INT32) for dimension in self.ragged}
        for name, spec in self.outputs.items():
            if name in self.roles:
                results[name] = by_role[self.roles[name]].astype(spec.dtype)
            else:
                results[name] = arrays[name]
        return results

    def encode(self, arrays: Mapping[str, Array]) -> list[Encoded]:
        """The library's tokens for each row. One that is too long and may not be truncated is one past the bound."""
        layout = self.layout
        columns = [_decoded(arrays[name]) for name in self.texts]
        columns[0] = [layout.prefix + text for text in columns[0]]
        limit = layout.bound + (not layout.may_truncate)
        return self.file.library.encode(list(zip(*columns)), limit, layout.truncates_from_the_left)


def takes_ids(wanted: RequestSpec) -> bool:
    """Whether a function has an input that is named and shaped as rows of ids."""
    return any(role == "ids" and len(wanted.inputs[name].dims) == 2 for name, role in _roles(wanted).items())


@functools.lru_cache(1)
def _encoder_of(file: TokenizerFile) -> Encoder:
    """It takes seconds to prepare, and all signatures share it."""
    return Encoder(file.parts)


def _decoded(texts: Array) -> list[str]:
    return [text.decode(errors="replace") for text in texts.tolist()]


def _roles(wanted: RequestSpec) -> dict[str, Role]:
    """An input's role follows from the last part of its name, as in `batch.input_ids`."""
    roles = {}
    for name in wanted.inputs:
        last_part = name.rpartition(".")[2].lower()
        if last_part in _ROLES_BY_NAME:
            roles[name] = _ROLES_BY_NAME[last_part]
    return roles


def _shape_of_rows(roles: Mapping[str, Role], wanted: RequestSpec) -> tuple[Dim, ...]:
    """The batch dimension and the length, which all the inputs that are filled must have."""
    shapes = {wanted.inputs[name].dims for name in roles}
    if list(roles.values()).count("ids") == 1 and len(shapes) == 1:
        shape = shapes.pop()
        if len(shape) == 2:
            return shape
    listed = ", ".join(f"{name}={spec}" for name, spec in wanted.inputs.items()) or "nothing"
    raise UsageError(
        "a tokenizer fills one input named ids or input_ids, and any named mask, attention_mask or "
        f"token_type_ids, all of one shape such as [b,s]; the function takes {listed}"
    )


def _widths(length: Dim, request: RequestSpec, tokenizer_bound: int | None) -> list[int]:
    """For each number of tokens up to the bound, the least length that holds them and that the constraints allow."""
    if isinstance(length, int):
        return [length] * (length + 1)
    own = [constraint for constraint in request.constraints if constraint.variables == [length]]

    def allowed(sizes: range) -> list[int]:
        return [size for size in sizes if all(constraint.holds({length: size}) for constraint in own)]

    # A bound is no larger than the largest number in the constraints. If they allow a size past that, there is none.
    numbers = re.findall(r"\b\d+\b", " ".join(map(str, own)))
    bound = min(_MAX_TOKENS, max(map(int, numbers), default=0))
    if allowed(range(bound + 1, 2 * bound + 2)):
        # `transformers` writes a huge number for a tokenizer that has no bound.
        bound = int(tokenizer_bound) if tokenizer_bound and tokenizer_bound <= _MAX_TOKENS else 0
    valid = allowed(range(1, bound + 1))
    if not valid or not length.isidentifier():
        raise UsageError(
            f"text is truncated to the bound on the ids' length {length!r}, and there is none",
            fix=f"add one such as --constraint '{length} <= 512'" if length.isidentifier() else "name that dimension",
        )
    return [valid[place] for place in np.searchsorted(valid, range(valid[-1] + 1))]
