"""jaxship config"""

import json
from typing import Any

import click

from jaxship_cli import options, output
from jaxship_cli import recipes as recipe_names
from jaxship_versions import project, recipes, settings
from jaxship_versions.declarations import options_of
from jaxship_versions.options import ExportOptions, ModelOptions, SettingOptions

_DEFAULT = "default"


@click.command("config", short_help="Show each setting and where it comes from.")
@click.argument("name", required=False, type=recipe_names.SOURCE, metavar="[RECIPE]")
@options.flags_of(ModelOptions, deniable=True, listed=SettingOptions)
@options.flags_of(ExportOptions, deniable=True, listed=SettingOptions)
@options.json_flag
def command(name: str | None, as_json: bool, **flags: Any) -> None:
    """Show what export would use here: from flags, then the environment, then RECIPE's table, then [tool.jaxship].

    It takes export's other flags too. Options that are left at their defaults are listed only with --json.
    """
    recipe = recipes.resolve(name, recipe_names.given(flags))
    resolved = settings.resolve(**{key: flags[key] for key in options_of(SettingOptions)}, recipe=name)

    report = {}
    for key, value in {"target": resolved.target.name, **resolved.stamp.to_json()}.items():
        report[key] = {"value": value, "source": resolved.origins[project.key_of(key)]}
    for key, option in project.recipe_options().items():
        if key in recipe.values:
            report[key] = {"value": recipe.values[key], "source": recipe.origins[key]}
        elif as_json and key not in report:
            report[key] = {"value": option.default, "source": _DEFAULT}
    if as_json:
        output.print_json(report)
        return

    rows = [[project.key_of(key), _text(entry["value"]), entry["source"]] for key, entry in report.items()]
    output.print_table(["setting", "value", "from"], rows)
    found = project.find()
    if name is None and found and found.recipes:
        output.say(f"\nrecipes: {', '.join(found.recipes)}")


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value)) or "none"
    return json.dumps(value, ensure_ascii=False)
