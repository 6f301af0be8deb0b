"""jaxship inspect"""

import json
from typing import Any

import click

import jaxship
from jaxship_cli import options, output, recipes

_WEIGHTS_SHOWN = 10
_OPS_SHOWN = 12


@click.command("inspect", short_help="Show what a model holds, and which targets can run it.")
@click.argument("path", type=recipes.BASE)
@options.pairs("--size", "sizes", "DIM=N", int, "Estimate a request's cost with this dimension's size; repeatable.")
@click.option("--cost", is_flag=True, help="Estimate the cost of a model that has no symbolic dimension.")
@click.option("--stablehlo", is_flag=True, help="Print each module's StableHLO text.")
@options.hashes
@click.option("--all", "everything", is_flag=True, help="List every weight and op, not only the largest.")
@click.option("--openapi", is_flag=True, help="Print the REST contract instead, as OpenAPI JSON.")
@click.option("--request", is_flag=True, help="Print the body of one valid REST request instead.")
@click.option("--signature", metavar="NAME", help="The signature that --request calls.  [default: serving_default]")
@options.json_flag
def command(path: str, sizes: dict[str, int], cost: bool, everything: bool, as_json: bool, **keywords: Any) -> None:
    """Describe the SavedModel, jax.export file or StableHLO at PATH, from any exporter. Nothing in it is run.

    Exits 1 if the files do not match the model's manifest.
    """
    model = jaxship.inspect(path, sizes=sizes if sizes or cost else None, **keywords)
    if keywords["openapi"]:
        output.print_json(model)
        return
    if keywords["request"]:
        click.echo(json.dumps(model))  # Indented, it would have a line for each number.
        return
    error = None
    if model["manifest"] and model["manifest"]["damaged_files"]:
        damaged = ", ".join(model["manifest"]["damaged_files"])
        error = f"these files do not match the manifest's sizes and hashes: {damaged}"
        model |= output.failure(error, "broken_model")
    if as_json:
        output.print_json(model)
    else:
        _print(model, everything)
    if error:
        click.echo(f"error: {output.printable(error)}", err=True)
        raise SystemExit(1)


def _print(model: dict[str, Any], everything: bool) -> None:
    _print_summary(model)
    click.echo()
    if model["functions"]:
        _print_signatures(model["functions"], "function")
    else:
        _print_signatures(model["signatures"], "signature")
    if model["weights"]:
        click.echo()
        _print_weights(model["weights"], everything)
    for module in model["modules"]:
        click.echo()
        _print_module(module, everything, has_stamp=model["format"] != "stablehlo")


def _print_summary(model: dict[str, Any]) -> None:
    facts = [
        ["format", model["format"]],
        ["size", output.size(model["bytes"])],
        ["runs on", ", ".join(model["targets"]) or "no target"],
    ]
    manifest = model["manifest"]
    if manifest:
        if manifest["damaged_files"]:
            state = "damaged"
        elif manifest["hashes_checked"]:
            state = "hashes match"
        else:
            state = "sizes match"
        producer = ", ".join(f"{name} {version}" for name, version in manifest["producer"].items())
        facts += [
            ["exported for", f"{manifest['target']} by {producer}"],
            ["files", state],
            ["passes and rewrites", ", ".join(manifest["passes"]) or "none"],
            ["batching", manifest["batching"]],
        ]
    output.print_table(["model", model["path"]], facts)


def _print_signatures(signatures: dict[str, Any], heading: str) -> None:
    rows = []
    for name, signature in signatures.items():
        for key, spec in signature["inputs"].items():
            if key in signature["optional"]:
                spec += " (optional)"
            rows.append([name, "input", key, spec])
        for key, spec in signature["outputs"].items():
            rows.append([name, "output", key, spec])
        for text in signature["constraints"]:
            rows.append([name, "constraint", "", text])
        rows += [[name, *row] for row in _padding_rows(signature)]
        if signature["batched"]:
            rows.append([name, "batching", signature["batched"], "in the graph"])
    output.print_table([heading, "", "name", "type"], rows)


def _padding_rows(signature: dict[str, Any]) -> list[list[str]]:
    rows = []
    for dimension, sizes in signature["buckets"].items():
        text = ", ".join(map(str, sizes))
        further = signature["overflow"].get(dimension)
        if dimension == signature["batched"]:
            text += "; a request with more rows is split"
        elif further:
            text += f"; then {len(further)} more up to {further[-1]}, each compiled on first use"
        rows.append(["buckets", dimension, text])
    for dimension, verdict in signature["padding"].items():
        rows.append(["padding", dimension, verdict])
    for dimension, reason in signature["unpadded"].items():
        rows.append(["not padded", dimension, " ".join(reason.split())])
    waste = signature.get("worst_waste")
    if waste:
        for dimension, factor in waste["dimensions"].items():
            rows.append(["worst waste", dimension, f"{factor:.2f} times"])
        rows.append(["worst waste", "in all", f"{waste['total']:.2f} times, for sizes above the first bucket"])
    return rows


def _print_weights(weights: list[dict[str, Any]], everything: bool) -> None:
    variable_count = len(weights)
    weights = [weight for variable in weights for weight in variable["parts"] or [variable]]
    shown = sorted(weights, key=lambda weight: weight["bytes"], reverse=True)
    if not everything:
        shown = shown[:_WEIGHTS_SHOWN]
    rows = []
    for weight in shown:
        rows.append([weight["name"], f"{weight['dtype']}{weight['shape']}", output.size(weight["bytes"])])
    total_bytes = sum(weight["bytes"] for weight in weights)
    grouping = f"in {variable_count} variables" if variable_count < len(weights) else ""
    rows.append([f"{len(weights)} in all", grouping, output.size(total_bytes)])
    output.print_table(["weight", "type", "size"], rows)


def _print_module(module: dict[str, Any], everything: bool, *, has_stamp: bool) -> None:
    stamp = module["stamp"]
    operations = _counts(module["ops"], None if everything else _OPS_SHOWN)
    version = module["bytecode_version"] or "of no stated version"
    facts = [["called by", ", ".join(module["signatures"]) or "no signature"]]
    if has_stamp:
        facts += [
            ["serialization version", stamp["serialization_version"]],
            ["platforms", ", ".join(stamp["platforms"]) or "any"],
            ["disabled checks", ", ".join(stamp["disabled_checks"]) or "none"],
        ]
    facts += [
        ["bytecode", f"StableHLO {version}, {output.size(module['bytecode_bytes'])}"],
        ["dimensions", ", ".join(module["dimensions"]) or "static"],
        ["custom calls", _counts(module["custom_calls"])],
        ["ops", f"{sum(module['ops'].values())}: {operations}"],
    ]
    if module["cost"]:
        facts.append(["cost", _cost(module["cost"])])
    output.print_table(["module", module["name"]], facts)
    if module["stablehlo"]:
        output.say(f"\n{module['stablehlo']}")


def _counts(counts: dict[str, int], limit: int | None = None) -> str:
    """The first `limit` names with their counts, on one line."""
    items = [f"{name.removeprefix('stablehlo.')} {count}" for name, count in counts.items()]
    if limit is not None and len(items) > limit:
        items = [*items[:limit], "..."]
    return ", ".join(items) or "none"


def _cost(cost: dict[str, Any]) -> str:
    text = f"{cost['flops']:,} FLOPs, {output.size(cost['bytes_accessed'])} accessed"
    if cost["memory_bytes"] is not None:
        text += f", {output.size(cost['memory_bytes'])} of memory"
    return f"{text} (from the {cost['source']})"
