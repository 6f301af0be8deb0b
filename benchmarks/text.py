"""What the tokenizer in the graph costs, beside its own library on one thread."""

import functools
import re
import statistics
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import jaxship
from benchmarks import exporters, measure, models, tokenizer_families
from jaxship.formats import SavedModel
from jaxship.runtime.process import Session, TensorFlow
from tools.docs import table

FAMILIES = {
    "BERT": "WordPiece",
    "RoBERTa": "Byte-level BPE",
    "ModernBERT": "Byte-level BPE",
    "Llama 3": "Byte-level BPE",
    "Qwen": "Byte-level BPE",
    "DeepSeek": "Byte-level BPE",
    "T5": "Unigram",
    "T5 .model": "Unigram",
    "Mistral": "BPE over characters",
    "Gemma": "BPE over characters",
    "Mistral .model": "BPE over characters",
}
ROWS = 64
TOKENS = 128
_WORDS_PER_ROW = 110
_TURNS = 9
_LATENCY_TURNS = 60
_DOCSTRING = re.compile(r'"""(.*?)"""', re.DOTALL)
_WORD = re.compile(r"(?<!\S)[A-Za-z][a-z']*[,.]?(?!\S)")


def sections(setup: measure.Setup) -> dict[str, str]:
    """The tokenizers in the graph beside their libraries, and what one adds to a model's latency."""
    target = setup.targets[0]
    rows = []
    with setup.runtime(target).start() as process:
        for family, kind in FAMILIES.items():
            unseen, warm = _tokenizing(family, target, setup, process)
            rows.append([f"{kind} ({family}), over the library", *_cells(*unseen), *_cells(*warm)])
        latency = _cells(*_minilm(target, setup, process))
        rows.append(["MiniLM from one text, over the same from ids", *latency, "", ""])
    return {"text": table(["What", "Milliseconds, unseen text", "Ratio", "Milliseconds, warm", "Ratio"], rows)}


def _cells(ours: float, theirs: float) -> list[str]:
    return [f"{1000 * ours:.2f} / {1000 * theirs:.2f}", f"{ours / theirs:.2f}"]


@functools.cache
def _batches() -> list[list[str]]:
    """English from the docstrings of Python's standard library, with no passage twice. One batch is for warming up."""
    words = []
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        words += _WORD.findall(" ".join(_DOCSTRING.findall(file.read_text(errors="replace"))))
    texts = [" ".join(words[start : start + _WORDS_PER_ROW]) for start in range(0, len(words), _WORDS_PER_ROW)]
    return [texts[ROWS * turn : ROWS * (turn + 1)] for turn in range(min(_TURNS + 1, len(texts) // ROWS))]


def _request(texts: list[str]) -> dict[str, np.ndarray]:
    return {"text": np.array([text.encode() for text in texts], object)}


def _seconds(session: Session, saved: SavedModel, name: str, request: dict[str, np.ndarray], calls: int) -> float:
    return statistics.median(session.time(saved.meta.signature_def[name], request, calls)[1])


def _library(file: Path) -> Callable[[list[str]], object]:
    import sentencepiece
    import tokenizers

    if file.suffix == ".model":
        return functools.partial(sentencepiece.SentencePieceProcessor(str(file)).encode, num_threads=1)
    tokenizers.set_max_threads(1)
    compiled = tokenizers.Tokenizer.from_file(str(file)).compile()
    return functools.partial(compiled.encode_batch, truncation=tokenizers.Truncation(TOKENS))


def _timed(encode: Callable[[list[str]], object], texts: list[str]) -> float:
    started = time.perf_counter()
    encode(texts)
    return time.perf_counter() - started


def _tokenizing(family: str, target: str, setup: measure.Setup, process: TensorFlow) -> list[tuple[float, float]]:
    """Our seconds and the library's: for a batch that neither has seen, and for the same batch again."""
    file = tokenizer_families.write(family, setup.scratch / family)
    model = jaxship.Model(lambda ids, mask: ids * mask, inputs=dict.fromkeys(("ids", "mask"), f"i32[b,{TOKENS}]"))
    saved = SavedModel(jaxship.export(model, setup.scratch / "text", target=target, tokenizer=file, buckets=False))
    turns = []
    with process.load(saved.folder) as session:
        for texts in _batches():
            library = _library(file)  # A new one has no word in its cache.
            library(["a"])
            turn = []
            for _ in ("unseen", "warm"):
                turn.append([_seconds(session, saved, "serving_default", _request(texts), 1), _timed(library, texts)])
            turns.append(turn)
    return [(ours, theirs) for ours, theirs in np.median(turns[1:], axis=0)]


def _minilm(target: str, setup: measure.Setup, process: TensorFlow) -> tuple[float, float]:
    """The seconds for one short text, and for its ids."""
    import tokenizers
    from huggingface_hub import hf_hub_download

    model = exporters.jaxship_model(models.benchmark("MiniLM"), models.weights_file("MiniLM", setup.scratch))
    file = hf_hub_download(models.PRETRAINED["MiniLM"], "tokenizer.json")
    saved = SavedModel(jaxship.export(model, setup.scratch / "text", target=target, tokenizer=file, buckets=False))
    library = tokenizers.Tokenizer.from_file(file).compile()
    turns = []
    with process.load(saved.folder) as session:
        for passage in _batches()[0][:_LATENCY_TURNS]:
            text = " ".join(passage.split()[:13])
            ids = np.array([library.encode(text, padding=None).ids], np.int32)
            requests = {"serving_default": _request([text]), "ids": {"ids": ids, "mask": np.ones_like(ids)}}
            turns.append([_seconds(session, saved, name, request, 5) for name, request in requests.items()])
    whole, bare = np.median(turns, axis=0)
    return whole, bare
