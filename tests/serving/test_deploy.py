"""Each file is read back by a real parser for its format."""

import json
import os
import shlex
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import jax.numpy as jnp
import kubernetes_validate
import pytest
import yaml
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

import jaxship
from helpers import ROOT, cli, cli_json, export, files
from jaxship.serving import plan, real_server

XLA = "--xla_cpu_compilation_enabled=true"
ODD = '-my "m\u00f6del" $HOME ${X} $(id) a:b,c\\ #\''


def model(base, **options):
    return export(jnp.negative, {"x": "f32[b]"}, base=f"./{base}", **options)


def config():
    return text_format.Parse(Path("out/models.config").read_text(), ModelServerConfig()).model_config_list.config


def kubernetes():
    documents = list(yaml.safe_load_all(Path("out/kubernetes.yaml").read_text()))
    for document in documents:
        kubernetes_validate.validate(document, "1.32", strict=True)
    return {document["kind"]: document for document in documents}


@pytest.mark.parametrize("name", ["plain", ODD, "123", "\u6a21\u578b"])
def test_names_and_paths_stay_text(name):
    model(name)
    result = cli_json("deploy", "-o", "out", f"./{name}/")
    (entry,) = config()
    folder = entry.base_path.removeprefix("/models/")
    assert (entry.name, entry.model_platform) == (name, "tensorflow") and (folder == name) == ("\\" not in name)
    assert files(f"out/image-models/{folder}/1") == files(f"{name}/1") and "\\" not in folder
    deployment = kubernetes()["Deployment"]
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert urllib.parse.unquote(container["readinessProbe"]["httpGet"]["path"]) == f"/v1/models/{name}/metadata"
    assert deployment["metadata"]["name"][0].isalpha() and deployment["metadata"]["name"].replace("-", "").isalnum()
    assert container["image"] in shlex.split(result["commands"]["kubernetes"])


def test_compose_reads_the_file():
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(program[0]) or subprocess.run([*program, "version"], capture_output=True).returncode:
        assert not os.environ.get("CI"), "CI must have Docker Compose"
        pytest.skip("Docker Compose is not installed")
    model(ODD)
    cli("deploy", "-o", "out", f"./{ODD}")
    done = subprocess.run(
        [*program, "-f", "out/compose.yaml", "config", "--format", "json"], capture_output=True, text=True, check=True
    )
    service = json.loads(done.stdout)["services"]["serving"]
    assert service["volumes"][1]["source"].replace("$$", "$") == os.path.abspath(ODD) and not done.stderr
    assert XLA in service["command"] and service["deploy"]["resources"]["reservations"]["devices"][0][
        "capabilities"
    ] == ["gpu"]


@pytest.mark.parametrize(
    ("options", "flags", "image"),
    [
        ({}, [], "2.18.1-gpu"),
        ({}, ["--cpu"], "2.18.1"),
        ({"target": "2.16"}, [], "2.16.1"),
        ({"platforms": "cpu"}, [], "2.18.1"),
        ({"target": "2.17"}, ["--target", "2.19"], "2.19.1-gpu"),
    ],
)
def test_the_image_follows_from_the_stamps(options, flags, image):
    model("m", **options)
    cli("deploy", "m", "-o", "out", *flags)
    lines = dict(line.split(" ", 1) for line in Path("out/Dockerfile").read_text().splitlines())
    assert lines["FROM"] == f"tensorflow/serving:{image}" and XLA in json.loads(lines["CMD"])
    documents = kubernetes()
    container = documents["Deployment"]["spec"]["template"]["spec"]["containers"][0]
    assert XLA in container["args"] and ("limits" in container["resources"]) == image.endswith("gpu")
    assert set(documents) == {"Deployment", "Service", "HorizontalPodAutoscaler"}


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({"target": "2.17"}, ["--gpu"], "no XLA for the GPU"),
        ({"target": "2.17", "platforms": "cuda"}, [], "no XLA for the GPU"),
        ({"platforms": "cuda"}, ["--cpu"], "CPU image"),
        ({"platforms": "cpu"}, ["--gpu"], "GPU image"),
        ({"target": "max"}, ["--target", "2.18"], "version 10"),
    ],
)
def test_impossible_pairs_are_refused(options, flags, message):
    model("m", **options)
    assert message in cli("deploy", "m", "-o", "out", *flags, status=1).stderr and not Path("out").exists()


def test_several_models_with_policies_labels_and_batching():
    for _ in range(3):
        model("a", buckets={"b": [4]})
    deployment = jaxship.deploy(["a", ROOT / "golden/peers/jax-0.4.23/network"], "out", keep=2, labels={"a:stable": 1})
    first, second = config()
    assert (list(first.model_version_policy.specific.versions), dict(first.version_labels)) == (
        [1, 2, 3],
        {"stable": 1},
    )
    assert (second.name, second.model_version_policy.latest.num_versions, deployment.serving_image) == (
        "network",
        2,
        "tensorflow/serving:2.18.1",
    )
    for flag in ("--enable_per_model_batching_parameters", "--allow_version_labels_for_unavailable_models"):
        assert flag in Path("out/Dockerfile").read_text()
    assert "version 9" in cli("deploy", "a", "-o", "out", "--label", "stable=9", status=2).stderr


def test_only_our_own_files_are_replaced():
    model("m")
    cli("deploy", "m", "-o", "out")
    model("m")
    cli("deploy", "m", "-o", "out")
    assert os.listdir("out/image-models/m") == ["2"]
    Path("Dockerfile").write_text("FROM mine")
    assert (
        "not replaced" in cli("deploy", "m", "-o", ".", status=1).stderr
        and Path("Dockerfile").read_text() == "FROM mine"
    )
    Path("m/3").mkdir()
    assert "would not start" in cli("deploy", "m", "-o", "out", status=1).stderr


def test_the_real_servers_command():
    model("a,b")
    served = plan.make_plan(["a,b"], None, False, 1, {}, jaxship.check)
    direct, docker = (
        real_server.command(program, served, "127.0.0.1", 9000) for program in ("tensorflow_model_server", "docker")
    )
    assert {XLA, "--rest_api_port=9000", "--model_name=a,b", f"--model_base_path={os.getcwd()}/a,b"} <= set(direct)
    assert {
        XLA,
        "127.0.0.1:9000:8501",
        "tensorflow/serving:2.18.1",
        f'type=bind,"source={os.getcwd()}/a,b",target=/models/model,readonly',
    } <= set(docker)
