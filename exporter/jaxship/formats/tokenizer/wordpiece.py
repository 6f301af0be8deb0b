"""A `vocab.txt`, as the tokenizer that BERT and its relatives make of it."""

import string
from typing import Any

from jaxship.core import JaxshipError
from jaxship.formats.tokenizer import legacy
from jaxship.formats.tokenizer.config import Config
from jaxship.formats.tokenizer.library import template, token_text

_BERT_TOKENS = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_MPNET_TOKENS = {"unk": "[UNK]", "cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
_REQUIRED_ROLES = ("unk", "cls", "sep")
# The families whose `tokenizer_class` in `transformers` reads a vocabulary as BERT does.
_FAMILIES = """
    Bert DistilBert Electra MobileBert SqueezeBert ConvBert RetriBert LayoutLM Lxmert Realm MPNet
    DPRContextEncoder DPRQuestionEncoder DPRReader
"""
_LONGEST_WORD = 100


def read(text: str, config: Config) -> tuple[dict[str, Any], Config]:
    """The `tokenizer.json` for a vocabulary, and the configuration with the special tokens that it left out.

    Unless the configuration says, case is lowered if no entry has a capital.
    """
    family = config.get("tokenizer_class", "Bert").removesuffix("Fast").removesuffix("Tokenizer")
    if family not in _FAMILIES.split():
        message = f"the tokenizer_class {config['tokenizer_class']} does not read a vocabulary as BERT does"
        raise JaxshipError(message, fix="give a tokenizer.json")
    vocabulary = {}
    for index, line in enumerate(text.split("\n")):
        entry = line.rstrip("\r \t")
        if entry:
            vocabulary[entry] = index

    config = dict(config)
    names = {}
    for role, usual in (_MPNET_TOKENS if family == "MPNet" else _BERT_TOKENS).items():
        names[role] = token_text(config.get(f"{role}_token")) or usual
        if names[role] in vocabulary:
            config.setdefault(f"{role}_token", usual)
        elif role in _REQUIRED_ROLES:
            raise JaxshipError(f"the vocabulary has no {names[role]}, so it is not BERT's", fix="give a tokenizer.json")

    start = [vocabulary[names["cls"]]]
    end = [vocabulary[names["sep"]]]
    processor = template(start, end + end, end, second_type=0) if family == "MPNet" else template(start, end, end)
    ordinary = "".join(entry for entry in vocabulary if not entry.startswith(("[", "<")))
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": None,
        "lowercase": set(ordinary).isdisjoint(string.ascii_uppercase),
    }
    model = {
        "type": "WordPiece",
        "vocab": vocabulary,
        "unk_token": names["unk"],
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": _LONGEST_WORD,
    }
    parts = {
        "added_tokens": [],
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": processor,
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": model,
    }
    return {"version": "1.0", **legacy.downgraded(parts)}, config
