"""A tokenizer of each family, for the benchmark and the tests.

Those in `PUBLISHED` are real files. The files of the others are behind a licence or not at hand, so each is built here
with its family's structure on SmolLM2's real vocabulary.
"""

import functools
import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from sentencepiece import sentencepiece_model_pb2

from jaxship.text.characters import named_bytes

PUBLISHED = {
    "BERT": ("google-bert/bert-base-uncased", "tokenizer.json"),
    "RoBERTa": ("FacebookAI/roberta-base", "tokenizer.json"),
    "T5": ("google-t5/t5-small", "tokenizer.json"),
    "T5 .model": ("google-t5/t5-small", "spiece.model"),
    "ModernBERT": ("answerdotai/ModernBERT-base", "tokenizer.json"),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"),
}
BUILT = ("Llama 3", "Qwen", "DeepSeek", "Llama 2", "Mistral", "Gemma", "Mistral .model", "Gemma .model")

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_DEEPSEEK = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + _SPACES
)
_PATTERNS = {
    "Llama 3": [_LLAMA3],
    "Qwen": [_LLAMA3.replace("{1,3}", "")],
    "DeepSeek": [r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK],
}
_MARK = "\u2581"
_SPECIAL = ["<unk>", "<s>", "</s>"]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_GEMMA_SYMBOLS = ["\n", "\n\n", _MARK * 2, _MARK * 3, "<table>"]


def write(family: str, folder: Path) -> Path:
    """Put a family's file in a folder, by itself."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / ("tokenizer.model" if family.endswith(".model") else "tokenizer.json")
    if family in PUBLISHED:
        path.write_bytes(Path(hf_hub_download(*PUBLISHED[family])).read_bytes())
    elif family.endswith(".model"):
        path.write_bytes(_sentencepiece(is_gemma=family.startswith("Gemma")))
    else:
        path.write_text(json.dumps(_of_bytes(family) if family in _PATTERNS else _of_characters(family)))
    return path


@functools.cache
def _base() -> dict:
    return json.loads(Path(hf_hub_download(*PUBLISHED["SmolLM2"])).read_bytes())


def _every_split(names: list[str]) -> list[list[str]]:
    """The merges that the converters list: every way to make each token, in the order of the tokens."""
    known = set(names)
    return [[name[:cut], name[cut:]] for name in names for cut in range(len(name)) if {name[:cut], name[cut:]} <= known]


def _of_bytes(family: str) -> dict:
    steps = []
    for pattern in _PATTERNS[family]:
        steps.append({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False})
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False})

    vocabulary = dict(_base()["model"]["vocab"])
    for code in range(0x144):  # SmolLM2 lacks a few bytes, and these families have all.
        if named_bytes(chr(code)):
            vocabulary.setdefault(chr(code), len(vocabulary))
    model = _base()["model"] | {"vocab": vocabulary}
    if family == "Llama 3":
        model |= {"ignore_merges": True, "merges": _every_split(list(vocabulary))}
    normalizer = {"type": "NFC"} if family == "Qwen" else None
    pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    return _base() | {"model": model, "normalizer": normalizer, "pre_tokenizer": pre_tokenizer}


@functools.cache
def _pieces() -> list[str]:
    """The tokens that are whole characters, with runs of spaces after the words, and single characters last."""
    texts = []
    for name in list(_base()["model"]["vocab"])[len(_base()["added_tokens"]) :]:
        text = named_bytes(name).decode(errors="replace").replace(" ", _MARK)
        if text.isprintable() and "\ufffd" not in text:
            texts.append(text)
    longer = sorted((text for text in texts if len(text) > 1), key=lambda text: not text.strip(_MARK))
    return list(dict.fromkeys([*longer, *sorted(set("".join(texts)))]))


def _of_characters(family: str) -> dict:
    vocabulary = {name: index for index, name in enumerate([*_SPECIAL, *_BYTES, *_pieces()])}
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    start = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    second = [{"SpecialToken": {"id": "<s>", "type_id": 1}}, {"Sequence": {"id": "B", "type_id": 1}}]
    decoders = [{"type": "Replace", "pattern": {"String": _MARK}, "content": " "}, {"type": "ByteFallback"}]
    decoders.append({"type": "Fuse"})
    if family != "Gemma":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    document = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": name, **flags} for index, name in enumerate(_SPECIAL)],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": start,
            "pair": start + second,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": _every_split(_pieces()), **options},
    }

    marks_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": _MARK}
    if family == "Mistral":
        first = {"type": "Metaspace", "replacement": _MARK, "prepend_scheme": "first", "split": False}
        return document | {"pre_tokenizer": first}
    if family == "Gemma":
        split = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
        return document | {"normalizer": marks_spaces, "pre_tokenizer": split}
    steps = [{"type": "Prepend", "prepend": _MARK}, marks_spaces]
    return document | {"normalizer": {"type": "Sequence", "normalizers": steps}}


def _sentencepiece(is_gemma: bool) -> bytes:
    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.add_dummy_prefix = not is_gemma
    model.normalizer_spec.remove_extra_whitespaces = False
    symbols = _GEMMA_SYMBOLS if is_gemma else []
    for kind, names in {
        "UNKNOWN": _SPECIAL[:1],
        "CONTROL": _SPECIAL[1:],
        "BYTE": _BYTES,
        "USER_DEFINED": symbols,
    }.items():
        for name in names:
            model.pieces.add(piece=name, type=kind)
    for rank, name in enumerate(_pieces()):
        if name not in symbols:
            # As in the real models, runs of spaces all have the lowest score.
            model.pieces.add(piece=name, score=-rank if name.strip(_MARK) else -1e9)
    return model.SerializeToString()
