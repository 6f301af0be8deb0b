"""Matching a signature's inputs with the Inputs of a functional Keras model."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxship.capture import arguments, trees
from jaxship.capture.arguments import Arguments, Place
from jaxship.core import Notify, UsageError


def place(model: Any, inputs: Mapping[str, Any], notify: Notify) -> Arguments:
    """The one nest that the model takes. An input that has an Input's key or name goes to that Input."""
    tensors, rebuild = trees.flatten(model.input)
    tables = _name_tables(tensors)
    inputs = dict(inputs)
    keywords = {}
    if "training" in inputs and len(inputs) > 1 and not any("training" in table for table in tables):
        keywords["training"] = inputs.pop("training")

    is_one_nest = len(inputs) == 1
    values = {}
    spellings = {}
    for path, value in trees.flatten(inputs)[0]:
        name = trees.join(path, ".")
        values[name] = value
        spellings[name] = _spellings(path, is_one_nest=is_one_nest)
    claims = _claims(spellings, tables)
    if not claims and len(inputs) == len(values) == len(tensors) > 1:
        return Arguments([rebuild(list(values.values()))], keywords)
    if not claims:
        return Arguments([_in_order(model, list(inputs.values()))], keywords)

    names = list(values)
    if is_one_nest and len(claims) == len(tensors):
        names = list(claims)  # Keras ignores the other keys of a dict.
    places = [Place(tensor.name, not _is_optional(model, tensor)) for _, tensor in tensors]
    if len(names) > len(places):
        raise UsageError(
            f"the inputs {names} are more than the Keras model's Inputs, {[each.name for each in places]}",
            fix="declare one input for each Input, under its name",
        )
    assigned = arguments.assign(names, claims, places, notify)
    leaves = [values[assigned[index]] if index in assigned else None for index in range(len(tensors))]
    return Arguments([rebuild(leaves)], keywords)


def _name_tables(tensors: Sequence[tuple[trees.Path, Any]]) -> list[dict[str, int]]:
    """The position of each Input by its path, by its last key, and by its own name. A shared name is left out."""
    paths = []
    keys = []
    for path, _ in tensors:
        has_key = any(isinstance(step, str) for step in path)
        paths.append(trees.join(path, ".") if has_key else None)
        keys.append(path[-1] if path and isinstance(path[-1], str) else None)
    own_names = [tensor.name for _, tensor in tensors]
    return [
        {name: index for index, name in enumerate(names) if name is not None and names.count(name) == 1}
        for names in (paths, keys, own_names)
    ]


def _spellings(path: trees.Path, *, is_one_nest: bool) -> list[str]:
    """What a declared input could be called in the model, from the most specific."""
    spellings = [trees.join(path, ".")]
    if is_one_nest and len(path) > 1:
        spellings.insert(0, trees.join(path[1:], "."))
    if isinstance(path[-1], str):
        spellings.append(path[-1])
    return spellings


def _claims(spellings: Mapping[str, Sequence[str]], tables: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """The position of the Input that each input names. A way of naming that covers every input is taken whole."""
    mixed: dict[str, int] = {}
    for table in tables:
        claims = {}
        for name, options in spellings.items():
            known = [option for option in options if option in table]
            if known:
                claims[name] = table[known[0]]
        if len(claims) == len(spellings):
            return claims
        mixed = claims | mixed
    return mixed


def _in_order(model: Any, values: Sequence[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    if isinstance(model.input, dict):
        return dict(zip(model.input, values))
    return list(values)


def _is_optional(model: Any, tensor: Any) -> bool:
    return any(getattr(layer, "optional", False) and layer.output is tensor for layer in model.operations)
