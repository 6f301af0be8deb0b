"""One declaration gives an option its keyword, its flag, its help and its place in the records."""

import dataclasses
import inspect
import pydoc
from pathlib import Path
from typing import Annotated, Literal

import click
import jax.numpy as jnp
import pytest
from click.testing import CliRunner

import jaxship
from helpers import ROOT, TINY, cli, export, python, quick
from jaxship.core.options import CompileOptions
from jaxship.pipeline import compiling
from jaxship.pipeline.keywords import with_keywords
from jaxship_cli import options as flags
from jaxship_cli.main import main
from jaxship_versions.declarations import About, Options, options_of
from jaxship_versions.options import ExportOptions, RetargetOptions

pytestmark = quick


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sample(Options):
    unroll: Annotated[bool, About("Unroll loops.")] = False
    inline: Annotated[bool, About("Inline calls.")] = True
    most_steps: Annotated[int, About("The longest loop.")] = 4
    order: Annotated[Literal["first", "last"], About("Where to start.")] = "first"


def test_a_field_becomes_a_flag():
    seen = []

    @click.command()
    @flags.flags_of(Sample)
    def command(**given):
        seen.append(Sample(**given))

    CliRunner().invoke(command, [], catch_exceptions=False)
    CliRunner().invoke(command, "--unroll --no-inline --most-steps 9 --order LAST", catch_exceptions=False)
    assert seen == [Sample(), Sample(unroll=True, inline=False, most_steps=9, order="last")]
    assert "The longest loop.  [default: 4]" in CliRunner().invoke(command, "--help").stdout


def test_a_field_named_no_something_is_a_plain_flag_beside_the_option_that_it_denies():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Tiled(Options):
        tiles: Annotated[dict | bool | None, About("Sizes.", flag="--tile", metavar="DIM=N", pair_value=int)] = None
        no_tiles: Annotated[bool, About("Do not tile.")] = False

    seen = []
    command = click.command("tile")(flags.flags_of(Tiled)(lambda **given: seen.append(Tiled(**given))))
    for line in ("", "--no-tiles", "--tile s=4"):
        CliRunner().invoke(command, line, catch_exceptions=False)
    assert seen == [Tiled(), Tiled(no_tiles=True), Tiled(tiles={"s": 4})]
    assert "no-no" not in CliRunner().invoke(command, "--help").stdout
    assert [options_of(Tiled)["tiles"].is_set(value) for value in (False, True, {"s": 4})] == [False, False, True]


def test_a_field_becomes_a_keyword():
    @with_keywords(Sample)
    def function(x, options):
        return x, options

    assert function(x=1, order=" Last") == (1, Sample(order="last"))
    with pytest.raises(jaxship.UsageError, match="order is first or last, not 'lst'; did you mean 'last'"):
        function(1, order="lst")
    with pytest.raises(TypeError, match="too many positional"):
        function(1, True)


@pytest.mark.parametrize(("name", "record"), [("export", ExportOptions), ("retarget", RetargetOptions)])
def test_every_option_is_shown_with_its_type_default_and_help(name, record):
    function = getattr(jaxship, name)
    parameters = inspect.signature(function).parameters
    manual = " ".join(pydoc.render_doc(function, renderer=pydoc.plaintext).split())
    command = main.get_command(click.Context(main), name)
    helps = {parameter.name: getattr(parameter, "help", None) for parameter in command.params}
    assert set(options_of(record)) == {field.name for field in dataclasses.fields(record)}
    for option in options_of(record).values():
        assert parameters[option.name].annotation == option.type
        assert parameters[option.name].default == option.default
        assert f"{option.name}: {option.about.help}" in manual
        assert helps[option.name].startswith(option.about.help)


def test_a_misspelt_keyword_gets_a_suggestion():
    with pytest.raises(jaxship.UsageError, match="export has no option 'bucket'; did you mean 'buckets'"):
        export(jnp.negative, {"x": "f32[b]"}, bucket={"b": [1]})
    with pytest.raises(jaxship.UsageError, match="retarget has no option 'platform'; did you mean 'platforms'"):
        jaxship.retarget("old", "m", platform="cpu")


def test_flags_reach_the_passes(monkeypatch):
    seen = []
    compile_model = compiling.compile_model

    def watched(model, options, *others):
        seen.append(options)
        return compile_model(model, options, *others)

    monkeypatch.setattr(compiling, "compile_model", watched)
    cli("export", TINY, "-o", "m", "--dump", "stages", "--no-fold", "--precision", "highest")
    for_a_server = CompileOptions(seen[0].settings, pads=True, joins=True, batching=True)
    assert seen == [dataclasses.replace(for_a_server, dump=Path("stages"), fold=False, precision="highest")]
    assert any("stablehlo." in file.read_text() for file in Path("stages").glob("*.mlir"))


@pytest.mark.parametrize("given", [{"model_version": 0}, {"max_drift": 0}, {"weights_dtype": jnp.dtype("int8")}])
def test_a_single_file_names_the_option_that_it_refuses(given):
    with pytest.raises(jaxship.UsageError, match=f"only to SavedModels: {next(iter(given))}\n"):
        export(jnp.negative, {"x": "f32[b]"}, format="stablehlo", buckets={}, **given)


def test_retargeting_a_saved_model_leaves_jax_to_the_child():
    code = "import sys, jaxship; jaxship.retarget(sys.argv[1], 'm'); print('jax' in sys.modules)"
    assert python(code, ROOT / "golden/versions/9").strip() == "False"


def test_a_float_option_takes_only_finite_numbers():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Limited(Options):
        limit: Annotated[float | None, About("The most.")] = None

    assert [Limited(limit=given).limit for given in (None, 0, " 1.5 ")] == [None, 0.0, 1.5]
    for given in ("abc", True, float("nan"), float("inf")):
        with pytest.raises(jaxship.UsageError, match="limit is a finite number"):
            Limited(limit=given)
