"""Recipes: `[tool.jaxship.models.NAME]`, under flags and the environment, and over `[tool.jaxship]`."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest

from helpers import ROOT, cli, cli_json, quick, write
from jaxship.formats import SavedModel
from jaxship_versions import project, recipes
from jaxship_versions.declarations import About, Options
from jaxship_versions.options import PathLike

PROJECT = """
    [tool.jaxship]
    target = 2.20
    platforms = ["cpu"]
    buckets = {b = [1, 4]}

    [tool.jaxship.models.scorer]
    source = "scoring.model:score"
    output = "models/scorer"
    params = "weights.npz"
    inputs = {x = "f32[b,2]", scale = "f32[]"}
    defaults = {scale = 0.5}
    constraints = "b <= 8"
    buckets = {b = [2, 8]}
    labels = {label = "labels.txt"}
    target = "tf-2.18"
"""
MODEL = """
    with open("offset.txt") as file:
        OFFSET = float(file.read())

    def score(params, x, scale):
        scores = x * params["w"] * scale + OFFSET
        return {"scores": scores, "label": scores.argmax(1)}
"""


def values(table, name=None, **flags):
    write("pyproject.toml", table)
    return recipes.resolve(name, flags).values


def test_a_recipe_runs_from_a_folder_below_and_its_name_stands_for_its_base(monkeypatch):
    write("pyproject.toml", PROJECT)
    write("scoring/model.py", MODEL)
    write("offset.txt", "10")
    write("labels.txt", "left\nright\n")
    np.savez("weights.npz", w=np.float32([2, 4]))
    write("deep/scorer/__init__.py", "")  # A package of the same name is no model.
    np.savez("deep/newer.npz", w=np.float32([8, 4]))
    monkeypatch.chdir("deep")
    monkeypatch.syspath_prepend("nowhere")  # This restores the path afterwards.

    assert cli_json("export", "scorer")["target"] == "tf-2.18"
    assert SavedModel("../models/scorer/1").signatures["serving_default"].buckets == {"b": [2, 8]}
    assert cli_json("run", "scorer", "--input", "x=[[1, 1]]") == {"label": ["right"], "scores": [[11, 12]]}

    monkeypatch.setenv("JAX_SERIALIZATION_VERSION", "8")
    cli("export", "scorer", "--params", "newer.npz")  # A flag's path is the shell's.
    assert SavedModel("../models/scorer").manifest.stamp.version == 8
    assert cli_json("run", "scorer", "--input", "x=[[1, 1]]")["label"] == ["left"]
    assert "weights" in cli("diff", "scorer/1", "scorer/2", "--no-run").stdout
    assert cli_json("rollback", "scorer") == {"restored": 1, "model_version": 3}
    assert cli_json("prune", "scorer", "--keep", 2, "--yes") == {"removed": [1]}
    assert [version["number"] for version in cli_json("versions", "scorer")] == [2, 3]
    assert sorted(os.listdir()) == ["newer.npz", "scorer"]


@quick
def test_a_flag_beats_the_environment_which_beats_the_recipe_which_beats_the_shared_table(monkeypatch):
    file = Path(write("pyproject.toml", PROJECT)).absolute()
    own = f"[tool.jaxship.models.scorer] in {file}"
    assert cli_json("config")["target"] == {"value": "tf-2.20", "source": f"[tool.jaxship] in {file}"}
    report = cli_json("config", "scorer")
    assert report["target"] == {"value": "tf-2.18", "source": own}
    assert report["buckets"] == {"value": {"b": [2, 8]}, "source": own}
    assert report["platforms"] == {"value": ["cpu"], "source": f"[tool.jaxship] in {file}"}
    assert report["verify"] == {"value": False, "source": "default"}
    monkeypatch.setenv("JAXSHIP_TARGET", "2.17")
    assert cli_json("config", "scorer")["target"] == {"value": "tf-2.17", "source": "JAXSHIP_TARGET"}
    assert cli_json("config", "scorer", "--target", "2.16")["target"] == {"value": "tf-2.16", "source": "--target"}
    assert "recipes: scorer" in cli("config").stdout and "b <= 8" in cli("config", "scorer").stdout


@quick
def test_a_flag_that_names_the_default_still_beats_the_table():
    write("pyproject.toml", '[tool.jaxship]\nverify = true\nno-fold = true\nPrecision = "HIGHEST"')
    report = cli_json("config")
    assert (report["verify"]["value"], report["fold"]["value"]) == (True, False)
    report = cli_json("config", "--no-verify", "--fold", "--precision", "default")
    assert [report[key]["value"] for key in ("verify", "fold", "precision")] == [False, True, "default"]


@quick
def test_tables_are_merged_entry_by_entry():
    assert values(PROJECT, "scorer", buckets={"s": [4]})["buckets"] == {"b": [2, 8], "s": [4]}
    assert list(values(PROJECT, "scorer", inputs={"scale": "f16[]"})["inputs"].values()) == ["f32[b,2]", "f16[]"]
    assert values(PROJECT, "scorer", inputs={"y": "f32[]"})["inputs"] == {"y": "f32[]"}
    assert values(f"{PROJECT}\n[tool.jaxship.models.plain]\nbuckets = {{}}", "plain")["buckets"] == {}


@quick
def test_a_new_declaration_is_a_key_with_its_type_and_its_paths(monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(Options):
        lexicons: Annotated[
            Mapping[str, PathLike] | None, About("Words.", flag="--lexicon", metavar="INPUT=FILE", pair_value=str)
        ] = None
        patterns: Annotated[Sequence[str], About("Names.", repeatable=True)] = ()
        tiles: Annotated[Mapping[str, Sequence[int]] | bool | None, About("Sizes.")] = None
        no_tiles: Annotated[bool, About("No sizes.")] = False

    monkeypatch.setattr(project, "ModelOptions", Later)
    table = '[tool.jaxship]\nlexicon = {user.city = "a,b.txt"}\npatterns = "x/*"\ntiles = {s = 4}'
    lexicons = {"user.city": str(Path("a,b.txt").absolute())}
    assert values(table) == {"lexicons": lexicons, "patterns": ["x/*"], "tiles": {"s": [4]}}
    assert "tiles" not in values(table, no_tiles=True)
    assert values("[tool.jaxship]\nno-tiles = true", tiles={"s": [2]}) == {"tiles": {"s": [2]}}
    assert values("[tool.jaxship]\ntiles = false") == {"tiles": False}


@quick
def test_only_paths_are_made_absolute():
    found = values("""
        [tool.jaxship]
        output = "gs://bucket/m"
        example = "~/a.npz"
        labels = {a = "no, yes", b = ["x.txt"], c = "config.json"}
        max-drift = {score = 0.05}
    """)
    assert found["output"] == "gs://bucket/m" and found["examples"] == [os.path.expanduser("~/a.npz")]
    assert found["labels"] == {"a": "no, yes", "b": ["x.txt"], "c": str(Path("config.json").absolute())}
    assert found["max_drift"] == {"score": 0.05}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verfy = true", "did you mean 'verify'"),
        ('verify = "yes"', "expected true or false"),
        ("model-version = true", "expected a whole number"),
        ("model-version = 1.5", "expected a whole number"),
        ("buckets = [1, 8]", "expected a table"),
        ('buckets = {b = ["many"]}', "a whole number"),
        ("inputs = {x = 3}", "a string"),
        ("params = 2024-01-01", "expected a string"),
        ("examples = [3]", "expected a path"),
        ('output = ""', "expected a path"),
        ('max-drift = "lots"', "finite number"),
        ("tolerance = 2.0", "from 0 to 1"),
        ('precision = "higest"', "did you mean 'highest'"),
        ('target = "tf-218"', "did you mean 'tf-2.18'"),
        ("buckets = {}\nbucket = {}", "twice"),
    ],
)
@quick
def test_a_bad_key_is_named_with_its_file(line, message):
    file = Path(write("pyproject.toml", f"[tool.jaxship.models.m]\n{line}")).absolute()
    error = cli("config", "m", status=2).stderr
    assert message in error and f"[tool.jaxship.models.m] in {file}" in error and line.split()[0] in error


@quick
def test_a_name_that_is_wrong_or_in_doubt_is_refused():
    write("pyproject.toml", f"{PROJECT}\n[tool.jaxship.models.bare]")
    for command in ("export", "config", "versions"):
        assert "did you mean 'scorer'" in cli(command, "scorr", status=2).stderr
    assert "has no source" in cli("export", "bare", status=2).stderr
    assert "has no output" in cli("inspect", "bare", status=2).stderr
    assert "-o BASE" in cli("export", "model.py:f", status=2).stderr
    Path("scorer/1").mkdir(parents=True)
    assert "write ./scorer, or models/scorer" in cli("prune", "scorer", "--yes", status=2).stderr

    write("pyproject.toml", '[tool.jaxship]\noutput = "m"\nmodels = {a = {}, b = {}}')
    assert "an output of its own" in cli("export", "a", status=2).stderr
    write("pyproject.toml", "[tool.jaxship]\nverify = ")
    assert "broken" in cli("versions", "scorer", status=1).stdout


@quick
def test_the_examples_have_recipes(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT / "examples")
    sources = {recipe.values["source"].partition(":")[0] for recipe in project.find().recipes.values()}
    assert all((ROOT / source).is_file() for source in sources) and len(sources) >= 5
    cli("export", "tiny", "-o", tmp_path / "m", "--no-verify", "--no-buckets")
    assert list(SavedModel(tmp_path / "m").signatures["serving_default"].inputs) == ["x"]
