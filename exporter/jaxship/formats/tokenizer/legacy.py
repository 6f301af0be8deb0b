"""Between the two versions of `tokenizer.json`. Releases of `tokenizers` before 1.0 know only version 1.0."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxship.formats.tokenizer.library import Part, flattened, template

_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BYTES_ONLY = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def upgraded(document: Part) -> dict[str, Any]:
    """The parts of a version 1.0 document in which the library has written out every default.

    What marks spaces stays among the pre-tokenizers, where that version applies it.
    """
    old_steps = flattened(document["pre_tokenizer"], "pretokenizers")
    byte_level = bool(old_steps) and old_steps[-1]["type"] == "ByteLevel" and document["model"]["type"] == "BPE"
    steps = []
    for step in old_steps:
        if byte_level and step is old_steps[-1]:
            steps += _byte_level_steps(step)
        elif step["type"] == "Metaspace":
            marking, *cutting = _metaspace_steps(step)
            # Version 2.0 has one step for these two.
            if cutting and marking["prepend"] == "always" and steps == [{"type": "WhitespaceSplit"}]:
                steps = [{**marking, "whitespace_match": "any_unicode"}, *cutting]
            else:
                steps += [marking, *cutting]
        else:
            steps.append(step)
    return {
        **document,
        "normalizer": _with_patterns(document["normalizer"], nested=True),
        "piece_normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _with_patterns(steps, nested=True)},
        "post_processor": _upgraded_processor(document["post_processor"]),
        "decoder": _with_patterns(document["decoder"], nested=True),
        "model": {**document["model"], "byte_level": byte_level},
    }


def _byte_level_steps(step: Part) -> list[Part]:
    steps: list[Part] = []
    if step["add_prefix_space"]:
        steps.append({"type": "PrefixSpace"})
    if step["use_regex"]:
        steps.append(_split({"Regex": _GPT2_PATTERN}, "Isolated"))
    return steps


def _metaspace_steps(step: Part) -> list[Part]:
    mark = step["replacement"]
    steps: list[Part] = [{"type": "Metaspace", "replacement": mark, "prepend": step["prepend_scheme"]}]
    if step["split"]:
        steps.append(_split({"String": mark}, "MergedWithNext"))
    return steps


def _split(pattern: Part, behavior: str) -> Part:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def _upgraded_processor(processor: Part | None) -> Part | None:
    # A byte-level processor changes only offsets.
    steps = [step for step in flattened(processor, "processors") if step["type"] != "ByteLevel"]
    if not steps:
        return None
    if len(steps) > 1:
        return processor
    step = steps[0]
    if step["type"] == "TemplateProcessing":
        single, pair = (_upgraded_items(step[key], step["special_tokens"]) for key in ("single", "pair"))
        return {"type": "TemplateProcessing", "single": single, "pair": pair}
    start = [step["cls"][1]]
    end = [step["sep"][1]]
    if step["type"] == "RobertaProcessing":
        return template(start, end + end, end, second_type=0)
    return template(start, end, end)


def _upgraded_items(items: Sequence[Part], special_tokens: Part) -> list[Part]:
    upgraded_items: list[Part] = []
    for item in items:
        if "Sequence" in item:
            upgraded_items.append({"seq": item["Sequence"]["id"], "type_id": item["Sequence"]["type_id"]})
        else:
            token = item["SpecialToken"]
            upgraded_items.append({"ids": special_tokens[token["id"]]["ids"], "type_id": token["type_id"]})
    return upgraded_items


def downgraded(parts: Part) -> dict[str, Any]:
    """Some parts as version 1.0 writes them. A byte-level model takes the place of the pre-tokenizer."""
    old = dict(parts)
    for key in parts.keys() & {"normalizer", "pre_tokenizer"}:
        old[key] = _with_patterns(parts[key], nested=False)
    if parts.get("model", {}).get("byte_level"):
        old["model"] = {key: value for key, value in parts["model"].items() if key != "byte_level"}
        old["pre_tokenizer"] = _BYTES_ONLY
    if parts.get("post_processor"):
        old["post_processor"] = _downgraded_processor(parts["post_processor"])
    return old


def _downgraded_processor(processor: Part) -> Part:
    special_tokens = {}
    templates: dict[str, list[Part]] = {"single": [], "pair": []}
    for key, items in templates.items():
        for item in processor[key]:
            type_id = item.get("type_id", 0)
            if "seq" in item:
                items.append({"Sequence": {"id": item["seq"], "type_id": type_id}})
            else:
                name = str(item["ids"])
                special_tokens[name] = {"id": name, "ids": item["ids"], "tokens": list(map(str, item["ids"]))}
                items.append({"SpecialToken": {"id": name, "type_id": type_id}})
    return {"type": "TemplateProcessing", **templates, "special_tokens": special_tokens}


def _with_patterns(value: Any, *, nested: bool) -> Any:
    """The value, with each regular expression as an object, as in version 2.0, or else as a string."""
    if isinstance(value, list):
        return [_with_patterns(each, nested=nested) for each in value]
    if not isinstance(value, Mapping):
        return value
    if "Regex" in value:
        return {"Regex": {"pattern": value["Regex"]} if nested else value["Regex"]["pattern"]}
    return {key: _with_patterns(each, nested=nested) for key, each in value.items()}
