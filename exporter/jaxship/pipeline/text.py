"""What an export is asked to do with strings, and the stages that do it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from jaxship.capture.trace import Trace
from jaxship.core import UsageError, suggest
from jaxship.core.names import DEFAULT_SIGNATURE, IDS_SIGNATURE
from jaxship.formats import label_files, tokenizer_files
from jaxship.formats.tokenizer.library import TokenizerFile
from jaxship.text.inputs import Tokenizing, takes_ids
from jaxship.text.outputs import Naming
from jaxship_versions.options import TextOptions

_FOR_A_SIGNATURE = re.compile(r"\s*(?P<signature>[\w./-]+)=(?P<text>.*)", re.DOTALL)


@dataclass(frozen=True)
class TextStages:
    """What one signature does with strings."""

    tokenizer: Tokenizing | None = None
    decoder: Naming | None = None
    ids_signature: str | None = None
    """The name of the signature that takes ids in place of text, if there is a tokenizer."""


@dataclass(frozen=True)
class Text:
    """The `TextOptions`, with their files read.

    The tokenizer serves every signature that takes ids. Labels and decoding apply to those and to the default one.
    """

    tokenizer: TokenizerFile | None = None
    pairs: bool = False
    decoded: Sequence[str] = ()
    """The outputs of ids that are returned as text."""
    end_token: str | None = None
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each output of indices, the strings to return."""
    prefixes: Mapping[str | None, str] = field(default_factory=dict)
    """What is put before each text, by signature. That under None is for the signatures that have none of their own."""

    @classmethod
    def of(cls, options: TextOptions) -> Self:
        lacks_tokenizer = options.tokenizer is None and (options.pairs or options.decode or options.prefix)
        lacks_decode = options.end_token is not None and not options.decode
        if lacks_tokenizer or lacks_decode:
            raise UsageError("--pairs, --prefix and --decode need a --tokenizer, and --end-token needs --decode")
        given_labels = options.labels or {}
        if not isinstance(given_labels, Mapping):
            raise UsageError('labels are given by output, as in labels={"label": ["no", "yes"]}')
        labels = {output: label_files.parse(given) for output, given in given_labels.items()}
        tokenizer = None
        if options.tokenizer is not None:
            tokenizer = tokenizer_files.load(options.tokenizer)
        return cls(tokenizer, options.pairs, options.decode, options.end_token, labels, _prefixes(options.prefix))

    def __bool__(self) -> bool:
        return bool(self.tokenizer or self.labels)

    def stages(self, traces: Mapping[str, Trace], aliases: Mapping[str, str]) -> dict[str, TextStages]:
        """The stages of each signature."""
        tokenized = self._tokenized(traces)
        prefixes = self._prefixes_by_signature(tokenized, aliases)
        served = list(dict.fromkeys([DEFAULT_SIGNATURE, *tokenized]))
        self._require_outputs([traces[name] for name in served])

        stages = dict.fromkeys(traces, TextStages())
        for name in served:
            trace = traces[name]
            after = self._after(trace)
            if self.tokenizer is None or name not in tokenized:
                stages[name] = TextStages(decoder=after)
                continue
            twin = IDS_SIGNATURE if name == DEFAULT_SIGNATURE else f"{name}_{IDS_SIGNATURE}"
            if twin in (*traces, *aliases):
                raise UsageError(f"with a tokenizer, the name {twin!r} is that of the signature which takes ids")
            generates = bool(after and after.decoded)
            before = Tokenizing(self.tokenizer, trace.inputs.request, self.pairs, prefixes[name], generates)
            _require_rows_in_place(before, after, trace)
            stages[name] = TextStages(before, after, twin)
        return stages

    def _tokenized(self, traces: Mapping[str, Trace]) -> list[str]:
        """The signatures that take text. If none takes ids, it is the default one, whose stage says what is wrong."""
        if self.tokenizer is None:
            return []
        return [name for name, trace in traces.items() if takes_ids(trace.inputs.request)] or [DEFAULT_SIGNATURE]

    def _prefixes_by_signature(self, tokenized: Sequence[str], aliases: Mapping[str, str]) -> dict[str, str]:
        prefixes = dict.fromkeys(tokenized, self.prefixes.get(None, ""))
        for name, prefix in self.prefixes.items():
            if name is None:
                continue
            if aliases.get(name, name) not in tokenized:
                raise UsageError(
                    f"there is a prefix for {name!r}, but no such signature takes text{suggest(name, tokenized)}",
                    fix=f"if '=' belongs to the prefix, name the signature too: '{tokenized[0]}={name}={prefix}'",
                )
            prefixes[aliases.get(name, name)] = prefix
        return prefixes

    def _require_outputs(self, traces: Sequence[Trace]) -> None:
        outputs = list(dict.fromkeys(name for trace in traces for name in trace.outputs))
        for name in (*self.labels, *self.decoded):
            if name not in outputs:
                raise UsageError(f"the function has no output {name!r} (it has {outputs}){suggest(name, outputs)}")

    def _after(self, trace: Trace) -> Naming | None:
        """The stage that turns the function's ids and indices into strings, if there is one."""
        labels = {name: each for name, each in self.labels.items() if name in trace.outputs}
        decoded = [name for name in self.decoded if name in trace.outputs]
        if not labels and not decoded:
            return None
        return Naming(trace.outputs, labels, decoded, self.tokenizer, self.end_token)


def _prefixes(given: str | Mapping[str, str] | Sequence[str] | None) -> dict[str | None, str]:
    """The prefixes by signature, from a mapping or from texts of the form `[SIGNATURE=]TEXT`."""
    if given is None:
        return {}
    if isinstance(given, str):
        given = [given]
    texts = given.values() if isinstance(given, Mapping) else given
    if not isinstance(given, Mapping | Sequence) or not all(isinstance(text, str) for text in texts):
        raise UsageError(f'a prefix is a text, as in prefix="query: " or prefix={{"encode": "query: "}}, not {given!r}')
    if isinstance(given, Mapping):
        return dict(given.items())

    prefixes: dict[str | None, str] = {}
    for text in given:
        named = _FOR_A_SIGNATURE.fullmatch(text)
        signature = named["signature"] if named else None
        if signature in prefixes:
            raise UsageError(f"there are two prefixes for {signature or 'every signature'}")
        prefixes[signature] = named["text"] if named else text
    return prefixes


def _require_rows_in_place(before: Tokenizing, after: Naming | None, trace: Trace) -> None:
    """Refuse left padding where it would show, since each text's answer starts in the first column."""
    if not before.layout.pads_on_the_left:
        return
    for name, spec in (after.outputs if after else trace.outputs).items():
        if set(spec.variables) & set(before.ragged):
            raise UsageError(
                f"the tokenizer pads on the left, so a text's place in output {name!r} ({spec}) of signature "
                f"{trace.name!r} would depend on the other texts",
                fix="give the ids a fixed length, or set the side of the padding to right in the tokenizer's files",
            )
