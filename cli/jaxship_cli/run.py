"""jaxship run"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import jaxship
from jaxship_cli import options, output, recipes
from jaxship_versions.errors import UsageError
from jaxship_versions.values import json_value


@click.command("run", short_help="Call a model in real TensorFlow.")
@click.argument("path", type=recipes.BASE)
@click.argument("files", nargs=-1, type=options.PATH, metavar="[FILE]")
@options.repeated(
    "--input",
    "named",
    "NAME=FILE|JSON",
    "One input, from a .npy or .json file, or written out. A string input takes any file's bytes.",
)
@click.option("--signature", metavar="NAME", help="[default: serving_default]")
@options.target("The release to run in.  [default: the model's own]")
@options.tensorflow
@options.timeout
@options.output("destination", "FILE.npz", "Save the outputs instead of printing them.", required=False)
@options.json_flag
@options.device
def command(
    path: str, files: Sequence[str], named: Sequence[str], destination: str | None, as_json: bool, **keywords: Any
) -> None:
    """Call the model at PATH with the inputs in FILE: .npy, .npz, or JSON such as a TF Serving request.

    \b
    jaxship run models/tiny --input 'x=[[1, 2, 3, 4]]'
    """
    # Without a name, --input is the whole request's file.
    files = [*files, *(item for item in named if "=" not in item)]
    values = options.assignments(
        "--input", "NAME=FILE or NAME=JSON", [item for item in named if "=" in item], _file_or_value
    )
    if len(files) + bool(values) > 1:
        raise UsageError("give one FILE with every input, or each input with --input NAME=...")
    if destination and not destination.lower().endswith(".npz"):
        raise UsageError(f"the outputs are saved as .npz, and {destination!r} does not end so")
    from jaxship.formats import json_tensors, outputs

    results = jaxship.run(path, files[0] if files else values, **keywords)
    if destination:
        outputs.save(results, Path(destination).expanduser())
    elif as_json:
        output.print_json({name: json_tensors.to_lists(array) for name, array in results.items()})
    else:
        output.say(outputs.describe(results))


def _file_or_value(text: str) -> Any:
    try:
        return json_value(text)
    except ValueError:
        if text[0] in '[{"':
            raise
        return Path(text).expanduser()
