"""Opening a tokenizer: Hugging Face's `tokenizer.json`, a SentencePiece `.model`, a `vocab.txt`, or their folder."""

import dataclasses
import importlib
import json
from pathlib import Path

from jaxship.core import JaxshipError, PathLike, UsageError, existing
from jaxship.formats.tokenizer import config as configs
from jaxship.formats.tokenizer import keys, sentencepiece_model, wordpiece
from jaxship.formats.tokenizer.config import Config
from jaxship.formats.tokenizer.hugging_face import HuggingFace
from jaxship.formats.tokenizer.library import Part, TokenizerFile

MAX_BYTES = 2**28

_FILE_PATTERNS = ("tokenizer.json", "*.model", "vocab.txt")  # In order of preference.


def load(given: PathLike) -> TokenizerFile:
    """Read a tokenizer's file, or the best one in a folder."""
    _require_libraries("regex", "tokenizers")
    path = existing(given, "tokenizer")
    if path.is_dir():
        path = _file_in(path)
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is not a regular file of at most {MAX_BYTES} bytes")
    try:
        return _with_settings_checked(_read(path))
    except JaxshipError:
        raise
    except Exception as error:  # The libraries raise plain exceptions.
        raise JaxshipError(f"cannot read the tokenizer {path}: {str(error)[:300]}") from None


def _require_libraries(*names: str) -> None:
    for name in names:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise UsageError(f"this tokenizer needs {name}: {error}", fix="pip install 'jaxship[text]'") from None


def _file_in(folder: Path) -> Path:
    for pattern in _FILE_PATTERNS:
        matches = sorted(folder.glob(pattern))
        if matches:
            return matches[0]
    raise UsageError(f"{folder} holds no {', '.join(_FILE_PATTERNS[:-1])} or {_FILE_PATTERNS[-1]}")


def _read(path: Path) -> TokenizerFile:
    config = configs.read(path.parent)
    if path.suffix.lower() == ".txt":
        return _of_document(*wordpiece.read(path.read_text("utf-8-sig"), config))
    # A name may go on after ".model", as tokenizer.model.v3 does.
    if path.suffix.lower() != ".json" and ".model" in map(str.lower, path.suffixes):
        _require_libraries("sentencepiece")
        return sentencepiece_model.read(path.read_bytes(), config)
    return _of_document(json.loads(path.read_bytes()), config)


def _of_document(document: Part, config: Config) -> TokenizerFile:
    library = HuggingFace(document)
    library = library.replacing(configs.changed_parts(config, library.parts, library.vocabulary))
    return TokenizerFile(library.parts, library, config, list(keys.unknown_in_tokenizer(document)))


def _with_settings_checked(file: TokenizerFile) -> TokenizerFile:
    unfollowed = [
        *file.unfollowed,
        *keys.unknown_in_config(file.config),
        *configs.misplaced_tokens(file.config, file.library.vocabulary),
        *configs.contradictions(file.config, file.parts),
    ]
    return dataclasses.replace(file, unfollowed=list(dict.fromkeys(unfollowed)))
