"""Rows that time each of the changes made for speed, with it over without it."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from jaxship import passes
from jaxship.passes import joining
from tools.gpu import parts
from tools.gpu.bundle import Bundle


class Switch(NamedTuple):
    """A change, and a model that it should make faster."""

    model: str
    on: Mapping[str, object] = {}
    """The options of the export that has it."""
    off: Mapping[str, object] | None = None
    """Those of the export that lacks it. None for a pass that has no flag, and is turned off from here."""


SWITCHES = {
    "pack_weights": Switch("MiniLM"),
    "merge_products": Switch("MiniLM"),
    joining.NAME: Switch("Ranker"),
    "widen_in_turn": Switch("MiniLM", {"weights_dtype": "int8"}),
    "bfloat16_products": Switch("BERT-base", {"precision": "bfloat16", "attention": "portable"}, {}),
    "find_attention": Switch("BERT-base", {"precision": "bfloat16", "attention": "fused"}),
    "unstack_layers": Switch("12 scanned layers"),
}
_FLAGGED = "MiniLM"


def rows(names: list[str], bundle: Bundle, scratch: Path, *, random_weights: bool) -> Iterator[tuple[str, Any]]:
    """The switches of these models, each at the model's first size."""
    for name in names:
        subject = parts.Subject(name, bundle, scratch, random_weights=random_weights)
        size = subject.sizes[0]
        for label, switch in SWITCHES.items():
            if switch.model != name:
                continue
            pair = {"on": subject.exported(**switch.on), "off": _without(label, switch, subject)}
            yield f"{label}, {subject.label(size)}", {"request": subject.request(size, switch.on), "models": pair}
        if name == _FLAGGED:
            model = subject.exported()
            pair = {"on": model, "off": model | {"without_flags": True}}
            yield f"xla_flags, {subject.label(size)}", {"request": subject.request(size, {}), "models": pair}
            yield f"second round of warmup, {subject.name}", parts.after_warmup(subject, bundle)


def _without(label: str, switch: Switch, subject: parts.Subject) -> dict[str, Any]:
    if switch.off is not None:
        return subject.exported(**switch.off)
    if label == joining.NAME:
        with mock.patch.object(joining, "MOST_SEPARATE", sys.maxsize):
            return subject.exported(**switch.on)
    others = tuple(each for each in passes.PASSES if each.name != label)
    if len(others) == len(passes.PASSES):
        raise LookupError(f"there is no pass {label!r}")
    with mock.patch.object(passes, "PASSES", others):
        return subject.exported(**switch.on)
