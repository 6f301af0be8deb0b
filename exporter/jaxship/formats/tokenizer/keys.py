"""The keys that a tokenizer's files may have. Any other might change the ids, so it is refused."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxship.formats.tokenizer.library import Part

_COMPONENTS = "normalizer piece_normalizer pre_tokenizer post_processor decoder"
_LISTS = {"normalizers", "pretokenizers", "processors", "decoders"}
_AFFIXES = "continuing_subword_prefix end_of_word_suffix"

# The keys of each object of a tokenizer.json, in either version: by its place, or by its type for a component.
_KEYS = {
    "file": f"version truncation padding role_to_token added_tokens model {_COMPONENTS}",
    "truncation": "direction max_length strategy stride",
    "padding": "strategy direction pad_to_multiple_of pad_id pad_type_id pad_token",
    "added_tokens": "id content single_word lstrip rstrip normalized special control",
    "model": f"vocab merges unk_token unk_id dropout fuse_unk byte_fallback byte_level ignore_merges {_AFFIXES}"
    " max_input_chars_per_word",
    "Sequence": " ".join(_LISTS),
    "BertNormalizer": "clean_text handle_chinese_chars strip_accents lowercase",
    "Precompiled": "precompiled_charsmap",
    "Prepend": "prepend",
    "Replace": "pattern content",
    "Strip": "strip_left strip_right content start stop",
    "ByteLevel": "add_prefix_space trim_offsets use_regex",
    "Metaspace": "replacement str_rep add_prefix_space prepend_scheme split prepend whitespace_match",
    "Split": "pattern behavior invert",
    "Digits": "individual_digits",
    "Punctuation": "behavior",
    "CharDelimiterSplit": "delimiter",
    "FixedLength": "length",
    "TemplateProcessing": "single pair special_tokens",
    "BertProcessing": "sep cls",
    "RobertaProcessing": "sep cls trim_offsets add_prefix_space",
    "WordPiece": "prefix cleanup",
    "BPEDecoder": "suffix",
    "CTC": "pad_token word_delimiter_token cleanup",
}

# The keys of a tokenizer_config.json that are read, beside those that end in "_token".
_FOLLOWED = """
    added_tokens_decoder additional_special_tokens extra_special_tokens model_specific_special_tokens extra_ids
    add_prefix_space do_lower_case strip_accents tokenize_chinese_chars tokenizer_class legacy
    padding_side pad_to_multiple_of pad_token_type_id truncation_side truncation_strategy
    max_length model_max_length max_len clean_up_tokenization_spaces
"""
_NUMBERS = ("pad_to_multiple_of", "pad_token_type_id", "max_length", "model_max_length", "max_len")
# These say where the files came from, or are about chats, offsets and overflow. None bears on the ids of a text.
_WITHOUT_EFFECT = """
    name_or_path _name_or_path special_tokens_map_file tokenizer_file full_tokenizer_file vocab_file merges_file
    vocab_size auto_map processor_class model_type backend is_local local_files_only from_slow use_fast revision
    trust_remote_code transformers_version model_input_names return_attention_mask return_token_type_ids
    chat_template use_default_system_prompt response_schema trim_offsets stride
"""
# These are followed where they have one of these values, with which they change nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "do_basic_tokenize": (True,),
    "never_split": ([],),
    "init_inputs": ([],),
    "split_special_tokens": (False,),
    "spaces_between_special_tokens": (False,),
    "sp_model_kwargs": ({},),
    "errors": ("replace",),
    "keep_accents": (True,),
    "split_by_punct": (False,),
    "vocab_type": ("spm",),
}


def unknown_in_tokenizer(document: Part) -> Iterator[str]:
    """Each key of a `tokenizer.json` that is not known, in words."""
    objects = [("file", document)]
    for place in ("truncation", "padding", "model"):
        objects.append((place, document.get(place) or {}))
    for token in document.get("added_tokens") or []:
        objects.append(("added_tokens", token))
    for place in _COMPONENTS.split():
        objects += _components(document.get(place))
    for name, found in objects:
        for key in sorted(found.keys() - {"type", *_KEYS.get(name, "").split()}):
            place = "" if name == "file" else f" of {name}"
            yield f"the key {key!r}{place} in tokenizer.json, which is not known,"


def _components(component: Part | None) -> Iterator[tuple[str, Part]]:
    if not component:
        return
    yield component.get("type", ""), component
    for key in component.keys() & _LISTS:
        for inner in component[key]:
            yield from _components(inner)


def unknown_in_config(config: Mapping[str, Any]) -> Iterator[str]:
    """Each setting of a `tokenizer_config.json` that is neither followed nor without effect, in words."""
    known = {*_FOLLOWED.split(), *_WITHOUT_EFFECT.split(), *_NEUTRAL_VALUES}
    for key, value in config.items():
        if value is None:
            continue
        if not _is_possible(key, value):
            yield setting(key, value)
        elif key not in known and not _is_about_a_token(key, value):
            yield f"the key {key!r} in tokenizer_config.json, which is not known,"


def _is_possible(key: str, value: object) -> bool:
    """Whether a setting has a value that can be followed."""
    if key in ("padding_side", "truncation_side"):
        return str(value).strip().lower() in ("left", "right")
    if key in _NUMBERS:
        return isinstance(value, int | float) and value >= 0
    return key not in _NEUTRAL_VALUES or value in _NEUTRAL_VALUES[key]


def _is_about_a_token(key: str, value: object) -> bool:
    names_one = key.endswith("_token") and isinstance(value, str | Mapping)
    return names_one or key in ("add_bos_token", "add_eos_token")


def setting(key: str, value: object) -> str:
    """A setting of the configuration, as the subject of a refusal."""
    return f"{key} = {value!r} in tokenizer_config.json"
