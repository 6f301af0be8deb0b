"""What an export is asked to do with strings, and the stages that do it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from jaxship.capture.trace import Trace
from jaxship.core import UsageError
from jaxship.core.names import DEFAULT_SIGNATURE, IDS_SIGNATURE
from jaxship.formats import label_files, tokenizer_files
from jaxship.formats.tokenizer_files import TokenizerFile
from jaxship.text.inputs import Tokenizing
from jaxship.text.outputs import Naming
from jaxship_versions.options import TextOptions


@dataclass(frozen=True)
class TextStages:
    """What one signature does with strings."""

    tokenizer: Tokenizing | None = None
    decoder: Naming | None = None
    ids_signature: str | None = None
    """The name of the signature that takes ids in place of text, if there is a tokenizer."""


@dataclass(frozen=True)
class Text:
    """The `TextOptions`, with their files read. They apply to the default signature."""

    tokenizer: TokenizerFile | None = None
    pairs: bool = False
    decoded: Sequence[str] = ()
    """The outputs of ids that are returned as text."""
    end_token: str | None = None
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each output of indices, the strings to return."""

    @classmethod
    def of(cls, options: TextOptions) -> Self:
        lacks_tokenizer = options.tokenizer is None and (options.pairs or options.decode)
        lacks_decode = options.end_token is not None and not options.decode
        if lacks_tokenizer or lacks_decode:
            raise UsageError("--pairs and --decode need a --tokenizer, and --end-token needs --decode")
        given_labels = options.labels or {}
        if not isinstance(given_labels, Mapping):
            raise UsageError('labels are given by output, as in labels={"label": ["no", "yes"]}')
        labels = {output: label_files.parse(given) for output, given in given_labels.items()}
        tokenizer = None
        if options.tokenizer is not None:
            tokenizer = tokenizer_files.load(options.tokenizer)
        return cls(tokenizer, options.pairs, options.decode, options.end_token, labels)

    def __bool__(self) -> bool:
        return bool(self.tokenizer or self.labels)

    def stages(self, traces: Mapping[str, Trace], aliases: Mapping[str, str]) -> dict[str, TextStages]:
        """The stages of each signature."""
        if self.tokenizer and IDS_SIGNATURE in (*traces, *aliases):
            raise UsageError(f"with a tokenizer, the name {IDS_SIGNATURE!r} is that of the signature which takes ids")
        stages = dict.fromkeys(traces, TextStages())
        default = traces[DEFAULT_SIGNATURE]
        ids_signature = IDS_SIGNATURE if self.tokenizer else None
        stages[DEFAULT_SIGNATURE] = TextStages(self._before(default), self._after(default), ids_signature)
        return stages

    def _before(self, trace: Trace) -> Tokenizing | None:
        """The stage that turns a request's text into the function's inputs, if there is one."""
        if self.tokenizer is None:
            return None
        return Tokenizing(self.tokenizer, trace.inputs.request, self.pairs)

    def _after(self, trace: Trace) -> Naming | None:
        """The stage that turns the function's ids and indices into strings, if there is one."""
        if not self.labels and not self.decoded:
            return None
        return Naming(trace.outputs, self.labels, self.decoded, self.tokenizer, self.end_token)
