"""The files that `transformers` keeps beside a tokenizer, and what their settings change in it."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from jaxship.formats.tokenizer.keys import setting
from jaxship.formats.tokenizer.library import Part, added_token, flattened, template, token_text

Config: TypeAlias = Mapping[str, Any]

_LISTS_OF_TOKENS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def read(folder: Path) -> dict[str, Any]:
    """The settings of `tokenizer_config.json`, with those that older releases kept in two more files."""
    config = _json_object(folder / "special_tokens_map.json")
    for key, value in _json_object(folder / "tokenizer_config.json").items():
        if value is not None:
            config[key] = value
    if not config.get("added_tokens_decoder"):
        special = {token_text(token) for token in _named_tokens(config)}
        config["added_tokens_decoder"] = {
            token_id: {"content": text, "special": text in special, "normalized": text not in special}
            for text, token_id in _json_object(folder / "added_tokens.json").items()
        }
    return config


def _json_object(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _named_tokens(config: Config) -> Iterator[object]:
    for key, value in config.items():
        if key.endswith("_token"):
            yield value
        elif key in _LISTS_OF_TOKENS and value:
            yield from value.values() if isinstance(value, Mapping) else value


def added_tokens(config: Config, vocabulary: Mapping[str, int]) -> list[Part]:
    """The tokens that the configuration numbers, and those of the vocabulary that it names as special."""
    tokens = {}
    for token_id, token in config["added_tokens_decoder"].items():
        tokens[token["content"]] = added_token(token["content"], int(token_id), token)
    for named in _named_tokens(config):
        text = token_text(named)
        if text in vocabulary and text not in tokens:
            tokens[text] = added_token(text, vocabulary[text], named if isinstance(named, Mapping) else {})
    return sorted(tokens.values(), key=lambda token: token["id"])


def misplaced_tokens(config: Config, vocabulary: Mapping[str, int]) -> Iterator[str]:
    """Each token that the configuration names and the tokenizer lacks or numbers otherwise, in words."""
    for token_id, token in config["added_tokens_decoder"].items():
        if vocabulary.get(token["content"]) != int(token_id):
            yield f"the id {token_id} that tokenizer_config.json gives to {token['content']!r}"
    for text in map(token_text, _named_tokens(config)):
        if text and text not in vocabulary:
            yield f"the special token {text!r} of tokenizer_config.json, which is not in the vocabulary,"


def changed_parts(config: Config, parts: Part, vocabulary: Mapping[str, int]) -> dict[str, Any]:
    """The parts of a tokenizer that the configuration overrides, as it would have them."""
    changed: dict[str, Any] = {}
    present = {token["content"] for token in parts["added_tokens"]}
    missing = [token for token in added_tokens(config, vocabulary) if token["content"] not in present]
    if missing:
        changed["added_tokens"] = [*parts["added_tokens"], *missing]

    normalizer = parts["normalizer"]
    if normalizer and normalizer["type"] == "BertNormalizer":
        options = {option: config[key] for key, option in _BERT_OPTIONS.items() if key in config}
        if not options.items() <= normalizer.items():
            changed["normalizer"] = {**normalizer, **options}

    processor = parts["post_processor"] or template([], [], [])
    if processor["type"] == "TemplateProcessing":
        wanted = with_start_and_end(processor, config, vocabulary)
        if wanted is not processor:
            changed["post_processor"] = wanted
    return changed


def with_start_and_end(processor: Part, config: Config, vocabulary: Mapping[str, int]) -> Part:
    """The template, or another if it disagrees with `add_bos_token` or `add_eos_token`."""
    single = processor["single"]
    ends = {"bos": single[0].get("ids", []), "eos": single[-1].get("ids", [])}
    wanted = dict(ends)
    for role, ids in ends.items():
        adds = config.get(f"add_{role}_token")
        token_id = vocabulary.get(token_text(config.get(f"{role}_token")))
        if adds and token_id is not None and token_id not in ids:
            wanted[role] = [token_id]
        elif adds is False and ids == [token_id]:
            wanted[role] = []
    if wanted == ends:
        return processor
    return template(wanted["bos"], wanted["eos"] + wanted["bos"], wanted["eos"])


def contradictions(config: Config, parts: Part) -> Iterator[str]:
    """Each setting that the finished tokenizer does not agree with, in words."""
    wants_prefix = config.get("add_prefix_space")
    is_spaced = parts["model"]["type"] != "WordPiece"  # WordPiece drops a space at the start anyway.
    if wants_prefix is not None and is_spaced and wants_prefix != _adds_prefix_space(parts):
        yield setting("add_prefix_space", wants_prefix)
    single = (parts["post_processor"] or {}).get("single") or [{}]
    for key, item in (("add_bos_token", single[0]), ("add_eos_token", single[-1])):
        if config.get(key) and "ids" not in item:
            yield f"{setting(key, True)}, which does not name that token,"


def _adds_prefix_space(parts: Part) -> bool:
    steps = flattened(parts["normalizer"], "normalizers") + flattened(parts["pre_tokenizer"], "pretokenizers")
    if parts["piece_normalizer"]:
        steps.append(parts["piece_normalizer"])
    for step in steps:
        if step["type"] == "PrefixSpace" or step.get("add_dummy_prefix") or step.get("prepend", "never") != "never":
            return True
    return False
