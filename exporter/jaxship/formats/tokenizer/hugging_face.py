"""The `tokenizers` library, behind one interface for its releases before 1.0 and since."""

import functools
import json
from collections.abc import Sequence
from typing import Any, Self

from jaxship.core import UsageError
from jaxship.formats.tokenizer import legacy
from jaxship.formats.tokenizer.library import Encoded, Part

_LEGACY = "1.0"
_CURRENT = "2.0"
_ID_LIMIT = 2**32  # The library fails on an id that is not a uint32.


class HuggingFace:
    """A `Library` for the contents of a `tokenizer.json`."""

    def __init__(self, document: Part) -> None:
        import tokenizers

        if document.get("version") == _CURRENT and not _compiles():
            message = f"a tokenizer.json of version {_CURRENT} needs tokenizers 1.0 or later"
            raise UsageError(message, fix="pip install --upgrade tokenizers")
        self._document = document
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(document))
        self._encoder = self._tokenizer.compile() if _compiles() else self._tokenizer

    @classmethod
    def of_parts(cls, parts: Part) -> Self:
        """The tokenizer that has just these parts."""
        if _compiles():
            return cls({"version": _CURRENT, "added_tokens": [], **parts})
        return cls({"version": _LEGACY, "added_tokens": [], **legacy.downgraded(parts)})

    def replacing(self, parts: Part) -> Self:
        """The same tokenizer, with another normalizer, post-processor or list of added tokens."""
        if not parts:
            return self
        if self._document.get("version") != _CURRENT:
            parts = legacy.downgraded(parts)
        return type(self)({**self._document, **parts})

    @functools.cached_property
    def parts(self) -> dict[str, Any]:
        """The tokenizer's components, as the library has understood them."""
        parts = dict(json.loads(self._tokenizer.to_str()))
        if parts["version"] == _LEGACY:
            parts = legacy.upgraded(parts)
        # The library may give an added token another id than the file does.
        for token in parts["added_tokens"]:
            token["id"] = self.vocabulary.get(token["content"], token["id"])
        return parts

    @functools.cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._encoder.get_vocab())

    def token(self, token_id: int) -> str | None:
        found: str | None = self._encoder.id_to_token(token_id)
        return found

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, for a tokenizer that neither pads nor truncates."""
        encode = self._encoder.encode_batch if _compiles() else self._encoder.encode_batch_fast
        return [encoding.ids for encoding in encode(texts)]

    def encode(self, rows: Sequence[Sequence[str]], limit: int, from_the_left: bool = False) -> list[Encoded]:
        import tokenizers

        batch = [row[0] if len(row) == 1 else tuple(row) for row in rows]
        direction = "left" if from_the_left else "right"
        if _compiles():
            truncation = tokenizers.Truncation(limit, direction=direction)
            encodings = self._encoder.encode_batch(batch, padding=None, truncation=truncation)
        else:
            _ = self.parts  # They are read from the object, which is about to change.
            self._encoder.no_padding()
            self._encoder.enable_truncation(limit, direction=direction)
            encodings = self._encoder.encode_batch(batch)
        return [Encoded(encoding.ids, encoding.type_ids) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._encoder.decode([index for index in ids if 0 <= index < _ID_LIMIT]))


def _compiles() -> bool:
    """Whether the installed library compiles a tokenizer before use. Those releases write version 2.0."""
    import tokenizers

    return hasattr(tokenizers, "CompiledTokenizer")
