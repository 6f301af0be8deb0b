"""The ops of each target's server, with their attributes, from `tensorflow_ops.json` and `linked_ops.json`."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from jaxship_versions.targets import Target


class Attribute(TypedDict, total=False):
    default: str
    """A serialized AttrValue, in hex."""
    types: list[int]
    """The dtypes that it allows, where they are limited."""


Ops: TypeAlias = Mapping[str, Mapping[str, Attribute]]


@functools.cache
def _tables() -> dict[str, Ops]:
    tables: dict[str, Ops] = {}
    current: Ops = {}
    for name, changes in _read_json("tensorflow_ops.json").items():
        current = tables[name] = {op: attrs for op, attrs in {**current, **changes}.items() if attrs is not None}
    return tables


@functools.cache
def ops_of(target: Target) -> Ops:
    """Every op that the target's server has: TensorFlow's own, and those of the packages that it links."""
    ops = dict(_tables()[target.name])
    for linked in _linked_ops(target).values():
        ops.update(linked)
    return ops


@functools.cache
def linked_packages(target: Target) -> Mapping[str, str]:
    """For each op that the target's server has and its TensorFlow lacks, the package that it is from."""
    packages = {}
    for package, ops in _linked_ops(target).items():
        packages.update(dict.fromkeys(ops, package))
    return packages


def _linked_ops(target: Target) -> dict[str, Ops]:
    """The ops that the target's server links, by package."""
    by_requirement = _read_json("linked_ops.json")
    return {package: by_requirement[f"{package}=={version}"] for package, version in target.image.linked.items()}


def _read_json(name: str) -> Any:
    return json.loads(Path(__file__).with_name(name).read_bytes())
