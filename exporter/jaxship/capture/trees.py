"""Flattening nested containers, with readable paths. Unlike JAX's own, dicts may mix keys of any type."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax

from jaxship.core import JaxshipError

Path: TypeAlias = tuple[Any, ...]

_MAX_DEPTH = 100


class Position(int):
    """A path step into a list or a tuple, as opposed to an integer dict key."""


def flatten(
    tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> tuple[list[tuple[Path, Any]], Callable[[Sequence[Any]], Any]]:
    """The leaves with their paths, and a function that builds the same tree around other leaves."""
    leaves: list[tuple[Path, Any]] = []

    def visit(node: Any, path: Path) -> Callable[[Iterator[Any]], Any]:
        if len(path) > _MAX_DEPTH:
            raise JaxshipError(f"{join(path[:4])}/... is nested more than {_MAX_DEPTH} levels deep")
        if type(node) is dict and not is_leaf(node):
            builders = {key: visit(value, (*path, key)) for key, value in node.items()}
            return lambda values: {key: build(values) for key, build in builders.items()}
        if not is_leaf(node):
            # The root is the first node that JAX asks about, so this opens exactly one level.
            seen = iter([False])
            children, structure = jax.tree_util.tree_flatten_with_path(node, lambda _: next(seen, True))
            if not children or children[0][0]:
                parts = [visit(child, (*path, _step(keys[0]))) for keys, child in children]
                return lambda values: structure.unflatten([build(values) for build in parts])
        leaves.append((path, node))
        return next

    build = visit(tree, ())
    return leaves, lambda values: build(iter(values))


def _step(key: Any) -> Any:
    if isinstance(key, jax.tree_util.SequenceKey):
        return Position(key.idx)
    if isinstance(key, jax.tree_util.FlattenedIndexKey):
        return Position(key.key)
    return getattr(key, "name", getattr(key, "key", key))


def join(path: Path, separator: str = "/") -> str:
    return separator.join(_text(step) for step in path if step != "")


def _text(step: Any) -> str:
    if isinstance(step, tuple):
        return join(step)
    # The default repr holds an address, which would make exports differ.
    plain = str(step) == object.__repr__(step)
    return (type(step).__name__ if plain else str(step)).encode(errors="backslashreplace").decode()
