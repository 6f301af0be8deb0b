"""A tokenizer that has been read: its description, and the library that owns its format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

Part: TypeAlias = Mapping[str, Any]
"""A tokenizer, or one of its components, as version 2.0 of `tokenizer.json` describes it."""

_USUAL_NAMES = {"pad": ("[PAD]", "<pad>"), "eos": ("</s>", "<|endoftext|>", "<eos>", "[SEP]")}


class Encoded(NamedTuple):
    """The tokens of one text, or of a pair, with no padding."""

    ids: list[int]
    types: list[int]


class Library(Protocol):
    """What gives the right answers for a tokenizer. It shares nothing with the graph."""

    @property
    def vocabulary(self) -> Mapping[str, int]:
        """The id of every token, added ones too."""

    def token(self, token_id: int) -> str | None:
        """The token that an id decodes as. Two ids may have the same one."""

    def encode(self, rows: Sequence[Sequence[str]], limit: int, from_the_left: bool = False) -> list[Encoded]:
        """The tokens of each row of one text or two, truncated to `limit`."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some ids, without special tokens. An id that has no token gives nothing."""


@dataclass(frozen=True, eq=False)
class TokenizerFile:
    """A tokenizer that has been read, whatever kind of file it came from."""

    parts: Part
    library: Library
    config: Mapping[str, Any]
    """The settings in the files beside it, such as `tokenizer_config.json`."""
    unfollowed: Sequence[str] = ()
    """The settings in its files that cannot be followed, each in words. They make an export refuse."""

    def id_of(self, role: Literal["pad", "eos"]) -> int | None:
        """The id of the token for padding or for the end: the one that the files name, or one with a usual name."""
        if role == "pad" and self.parts["padding"] and not self.config.get("pad_token"):
            return int(self.parts["padding"]["pad_id"])
        key = f"{role}_token"
        own_roles = self.parts.get("role_to_token") or {}
        for candidate in (self.config.get(key), own_roles.get(key), *_USUAL_NAMES[role]):
            name = token_text(candidate)
            if name in self.library.vocabulary:
                return self.library.vocabulary[name]
        return None

    @property
    def pad_id(self) -> int:
        """What rows are padded with. A tokenizer that has no token for it, as GPT-2's, pads with its end token."""
        pad = self.id_of("pad")
        if pad is not None:
            return pad
        return self.id_of("eos") or 0

    @property
    def padding(self) -> dict[str, Any]:
        """How rows are padded, in the words of `tokenizer.json`. The configuration has the last word."""
        keys = {"direction": "padding_side", "pad_to_multiple_of": "pad_to_multiple_of"}
        return self._overridden("padding", {**keys, "pad_type_id": "pad_token_type_id"})

    @property
    def truncation(self) -> dict[str, Any]:
        """How texts are truncated, likewise."""
        settings = self._overridden("truncation", {"direction": "truncation_side", "strategy": "truncation_strategy"})
        for key in ("max_length", "model_max_length", "max_len"):
            if not settings.get("max_length") and isinstance(self.config.get(key), int | float):
                settings["max_length"] = self.config[key]
        return settings

    def _overridden(self, part: str, config_keys: Mapping[str, str]) -> dict[str, Any]:
        settings = dict(self.parts[part] or {})
        for key, config_key in config_keys.items():
            value = self.config.get(config_key)
            if isinstance(value, str) and key not in ("direction", "strategy"):
                continue  # It is among the settings that are not followed.
            if isinstance(value, str):
                settings[key] = value.strip().title().replace("_", "")
            elif value is not None:
                settings[key] = value
        return settings


def token_text(token: object) -> str:
    """The text of a token that a configuration names, either bare or with its options. Empty if it names none."""
    text = token.get("content") if isinstance(token, Mapping) else token
    return text if isinstance(text, str) else ""


def added_token(content: str, token_id: int, options: Mapping[str, Any]) -> dict[str, Any]:
    """An entry of `added_tokens`. It is special and matched as it stands, unless `options` say otherwise."""
    defaults = {"special": True, "normalized": False, "single_word": False, "lstrip": False, "rstrip": False}
    flags = {name: bool(options.get(name, default)) for name, default in defaults.items()}
    return {"id": token_id, "content": content, **flags}


def flattened(part: Part | None, key: str) -> list[Part]:
    """The components that a part applies, in order. A `Sequence` holds its own under `key`."""
    if not part:
        return []
    if part["type"] != "Sequence":
        return [part]
    parts = []
    for inner in part[key]:
        parts += flattened(inner, key)
    return parts


def template(start: Sequence[int], between: Sequence[int], end: Sequence[int], second_type: int = 1) -> Part:
    """The post-processor that puts these ids around a text, and between the two of a pair."""
    first: list[Part] = [{"ids": list(start)}, {"seq": "A"}]
    second: list[Part] = [{"seq": "B", "type_id": second_type}, {"ids": list(end), "type_id": second_type}]
    single = [*first, {"ids": list(end)}]
    pair = [*first, {"ids": list(between)}, *second]
    return {"type": "TemplateProcessing", "single": _without_empty(single), "pair": _without_empty(pair)}


def _without_empty(items: Sequence[Part]) -> list[Part]:
    return [item for item in items if "seq" in item or item["ids"]]
