"""Names that every layer uses: of signatures, and of the user's files."""

import os
from pathlib import Path
from typing import TypeAlias

from jaxship_versions.errors import UsageError, suggest

PathLike: TypeAlias = str | os.PathLike[str]

DEFAULT_SIGNATURE = "serving_default"
IDS_SIGNATURE = "ids"
"""Beside a default signature that takes text: the same function, on ids."""
EXAMPLES_SIGNATURE = "examples"
"""Beside the default signature: the same function, on serialized `tf.Example`s."""
EXAMPLES_INPUT = "examples"
EXAMPLE_METHODS = ("regress", "classify")
"""TF Serving's methods that take `tf.Example`s. Our signatures for them have the same names."""
METHOD_INPUT = "inputs"
"""The input that those methods feed."""
INIT_SIGNATURE = "__saved_model_init_op"


def existing(path: PathLike, what: str) -> Path:
    """`path` with `~` expanded, or an error that suggests a neighbour."""
    found = Path(path).expanduser()
    if not os.path.exists(found):
        neighbours = os.listdir(found.parent) if os.access(found.parent, os.R_OK) and found.parent.is_dir() else []
        raise UsageError(f"{what} {str(found)!r} does not exist{suggest(found.name, neighbours)}")
    return found


WARMUP_PREFIX = "__jaxship_warmup_"


def warmup_signature(name: str) -> str:
    """A signature's way around its processors, which is no part of the model's interface."""
    return WARMUP_PREFIX + name


def shown_signature(name: str) -> str:
    if name.startswith(WARMUP_PREFIX):
        return f"{name.removeprefix(WARMUP_PREFIX)} (without its processors)"
    return name


def seeded_signature(name: str) -> str:
    """Beside a signature that draws a fresh key: the same function, with the key as an input."""
    return "seeded" if name == DEFAULT_SIGNATURE else f"{name}_seeded"


def row_sizes(dimension: str) -> str:
    """Among a stage's results, the `i32[rows]` that holds each row's own size along a ragged dimension."""
    return f"__jaxship_sizes_of_{dimension}"


def set_aside(name: str) -> str:
    """Among a stage's results, an input as it was sent, which is to be returned."""
    return f"__jaxship_sent_as_{name}"
