"""Each file is read back by a real parser for its format.

`kserve_schema.json.gz` is the `openAPIV3Schema` of KServe 0.20.0's InferenceService (Apache-2.0), from
`config/crd/full/serving.kserve.io_inferenceservices.yaml`.
"""

import gzip
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import jax
import jax.numpy as jnp
import jsonschema
import kubernetes_validate
import numpy as np
import pytest
import yaml
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

import jaxship
from helpers import ROOT, cli, cli_json, export, files
from jaxship.deployment import plan, yaml_text
from jaxship.formats import SavedModel
from jaxship.formats.storage.folder import Folder
from jaxship.release import pruning
from jaxship.serve import real_server
from jaxship_versions import find_target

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
    assert urllib.parse.unquote(container["startupProbe"]["httpGet"]["path"]) == f"/v1/models/{name}/metadata"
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
    assert service["volumes"][3]["source"].replace("$$", "$") == os.path.abspath(ODD) and not done.stderr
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
    assert ("HorizontalPodAutoscaler" in documents) != image.endswith("gpu")
    assert documents["Deployment"]["spec"].get("replicas") == (1 if image.endswith("gpu") else None)


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({"target": "2.17"}, ["--gpu"], "no XLA for the GPU"),
        ({"target": "2.17", "platforms": "cuda"}, [], "no XLA for the GPU"),
        ({"platforms": "cuda"}, ["--cpu"], "CPU image"),
        ({"platforms": "cpu"}, ["--gpu"], "GPU image"),
        ({"target": "max"}, ["--target", "2.18"], "version 10"),
        ({"target": "2.22"}, [], "no TF Serving image is known to exist for tf-2.22"),
        ({}, ["--target", "2.22", "--cpu"], "--target tf-2.21"),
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
    flags = Path("out/Dockerfile").read_text()
    assert "--allow_version_labels_for_unavailable_models" in flags and "--enable_batching" not in flags
    assert "--num_load_threads=4" in flags and "retries" not in flags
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
        "XLA_FLAGS=--xla_cpu_parallel_codegen_split_count=1",
        "tensorflow/serving:2.18.1",
        f'type=bind,"source={os.getcwd()}/a,b",target=/models/model,readonly',
    } <= set(docker)


def container():
    return kubernetes()["Deployment"]["spec"]["template"]["spec"]["containers"][0]


def environment():
    return {each["name"]: each["value"] for each in container()["env"]}


def kserve():
    return yaml.safe_load(Path("out/kserve.yaml").read_text())


def service():
    return yaml.safe_load(Path("out/compose.yaml").read_text())["services"]["serving"]


def test_an_artifact_that_leaves_batching_to_the_server_is_served_without():
    result = cli("deploy", ROOT / "golden/formats/server_batching", "-o", "out")
    assert not any("batching" in flag for flag in container()["args"]) and "export it again" in result.stderr
    assert not list(Path("out").rglob("batching_params.pbtxt"))


@pytest.mark.long
def test_whatever_changes_the_image_changes_its_tag_and_the_pods():
    def state(*flags):
        cli("deploy", "m", "-o", "out", *flags)
        return container()["image"], str(kubernetes()["Deployment"]["spec"]["template"]), str(service())

    model("m"), model("m")
    changes = [[], ["--target", "2.19"], ["--keep", 2], ["--label", "stable=1"], ["--keep", 2, "--label", "stable=2"]]
    states = [state(*flags) for flags in changes]
    assert all(len(set(each)) == len(changes) for each in zip(*states)) and state() == states[0]
    shutil.rmtree("m/2")
    model("m", buckets={"b": [2]})
    assert state()[0] != states[0][0]
    assert state("--image", "host:5000/m")[0] == f"host:5000/{state()[0]}"
    fixed = [state("--image", "team/m:7", *flags) for flags in changes[2:4]]
    assert fixed[0][0] == fixed[1][0] == "team/m:7" and fixed[0][1] != fixed[1][1]
    assert container()["imagePullPolicy"] == "Always" and "poll" not in " ".join(container()["args"])


def test_two_sets_of_models_never_share_a_name():
    sets = [["my-model"], ["my_model"], ["My-Model"], ["my", "model"], ["7"], ["model-7"]]
    for name in {name for names in sets for name in names}:
        model(name)
    found = [jaxship.deploy(names, "out") and kubernetes()["Service"]["metadata"]["name"] for names in sets]
    assert len(set(found)) == len(sets) and found[0] == "my-model"


def test_only_an_image_with_a_registry_is_pushed():
    model("m")
    assert "--image REGISTRY/NAME" in (printed := cli("deploy", "m", "-o", "out").stdout) and "push" not in printed
    assert "docker push team/m:1-" in cli("deploy", "m", "-o", "out", "--image", "team/m").stdout


def test_the_cache_is_on_a_volume_where_the_release_has_one():
    model("m"), model("old", target="2.15")
    cli("deploy", "m", "-o", "out", "--cache-claim", "shared")
    mount = container()["volumeMounts"][0]["mountPath"]
    assert environment()["TF_XLA_FLAGS"] == f"--tf_xla_persistent_cache_directory={mount}/2.18.1-gpu"
    assert "claimName: shared" in Path("out/kubernetes.yaml").read_text()
    assert service()["volumes"][-1]["target"] == mount
    cli("deploy", "old", "-o", "out")
    written = Path("out/kubernetes.yaml").read_text() + Path("out/compose.yaml").read_text()
    assert "cache" not in written.replace(os.getcwd(), "")


@pytest.mark.parametrize(("flags", "gpu"), [(["--cpu"], False), (["--gpu"], True)])
def test_every_file_starts_the_server_in_the_same_way(flags, gpu):
    model("m")
    cli("deploy", "m", "-o", "out", *flags)
    own = container()
    assert environment()["XLA_FLAGS"].split() == list(find_target("2.18").xla_flags_for(gpu=gpu))
    assert ("command_buffer" in environment()["XLA_FLAGS"]) == gpu == ("TF_FORCE_GPU_ALLOW_GROWTH" in environment())
    assert not re.search(r"\$[$(]", own["command"][2])  # Kubernetes would expand that.

    assert [part.replace("$$", "$") for part in service()["entrypoint"]] == own["command"]
    assert (service()["command"], service()["environment"]) == (own["args"], environment())
    (in_kserve,) = kserve()["spec"]["predictor"]["containers"]
    assert all(in_kserve[key] == own[key] for key in ("image", "command", "args", "env")) and XLA in own["args"]
    lines = [line.split(" ", 1) for line in Path("out/Dockerfile").read_text().splitlines()]
    assert [json.loads(dict(lines)[word]) for word in ("ENTRYPOINT", "CMD")] == [own["command"], own["args"]]
    assert dict(shlex.split(rest)[0].split("=", 1) for word, rest in lines if word == "ENV") == environment()


def test_the_files_that_the_flags_name_are_in_the_container():
    model("m", batching=False)
    cli("deploy", "m", "-o", "out")
    named = {flag.partition("=")[2] for flag in container()["args"] if "_config_file=" in flag}
    mounted = {volume["target"]: Path("out", volume["source"]) for volume in service()["volumes"]}
    assert len(named) == 3 and all(mounted[path].is_file() for path in named)
    *copied, folder = shlex.split(re.findall("COPY (.*)", Path("out/Dockerfile").read_text())[-1])
    assert {folder + name for name in copied} == named
    assert {f"!{name}" for name in copied} <= set(Path("out/.dockerignore").read_text().split())


def test_metrics_are_on_where_the_pods_say_they_are():
    model("m")
    cli("deploy", "m", "-o", "out")
    (path,) = re.findall(r'enable: true\s+path: "(.*)"', Path("out/monitoring.config").read_text())
    expected = {"prometheus.io/scrape": "true", "prometheus.io/port": "8501", "prometheus.io/path": path}
    assert "--rest_api_port=8501" in container()["args"]
    assert expected.items() <= kubernetes()["Deployment"]["spec"]["template"]["metadata"]["annotations"].items()
    assert expected.items() <= kserve()["spec"]["predictor"]["annotations"].items()


@pytest.mark.parametrize("flags", [["--cpu", "--cache-claim", "shared"], ["--gpu", "--min-replicas", 2]])
def test_the_inference_service_fits_kserves_schema(flags):
    model("m")
    cli("deploy", "m", "-o", "out", *flags)
    schema = json.loads(gzip.decompress((ROOT / "tests/deployment/kserve_schema.json.gz").read_bytes()))
    validator = jsonschema.Draft4Validator(without_unknown_fields(schema))
    document = kserve()
    validator.validate(document)
    predictor = document["spec"]["predictor"]
    assert (predictor["minReplicas"], predictor["maxReplicas"]) == ((2, 2) if "--gpu" in flags else (1, 4))
    resources = predictor["containers"][0]["resources"]
    assert int(resources["limits"]["memory"][:-2]) >= int(resources["requests"]["memory"][:-2])
    predictor["containers"][0]["argz"] = []
    assert not validator.is_valid(document)


def without_unknown_fields(schema):
    """The schema as `kubectl apply` reads it: a field that it does not list is an error."""
    for child in (*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])):
        without_unknown_fields(child)
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


@pytest.mark.parametrize("text", ["123456789e12", "1e3", "0o17", "0b1", "1_0", "y", "N", "on", "null", ".5", "+1", "~"])
def test_a_string_that_go_would_misread_is_quoted(text):
    assert yaml_text.dump({"key": text}) in (f'key: "{text}"\n', f"key: '{text}'\n")


def test_server_flags_replace_ours_and_stay_text():
    model("m", batching=False)
    given = ["--grpc_max_threads=64", " rest-api-num-threads 7 ", "--ssl_config_file=/a b/$(HOME)$$x$y", "--version"]
    cli("deploy", "m", "-o", "out", *(f"--server-flag={flag}" for flag in given))
    expected = ["--grpc_max_threads=64", "--rest_api_num_threads=7", given[2], "--version"]
    in_kubernetes = [flag.replace("$$", "$") for flag in container()["args"]]
    assert in_kubernetes == [flag.replace("$$", "$") for flag in service()["command"]]
    assert set(expected) < set(in_kubernetes) and not any(flag.endswith("threads=128") for flag in in_kubernetes)
    assert "/$$(HOME)" in " ".join(container()["args"])
    for refused in ("--port=1", "--xla_cpu_compilation_enabled=false", "", "--a=1\nRUN x", "=3"):
        assert "flag" in cli("deploy", "m", "-o", "out", f"--server-flag={refused}", status=2).stderr


def test_shapes_compile_side_by_side_unless_that_would_silence_a_flag():
    model("m", batching=False)
    cli("deploy", "m", "-o", "out")
    assert "--platform_config_file" in str(container()["args"])
    result = cli("deploy", "m", "-o", "out", "--server-flag", "--tensorflow_intra_op_parallelism=2")
    assert "--platform_config_file" not in str(container()["args"]) and "one at a time" in result.stderr


def test_memory_follows_the_weights_and_the_warm_shapes():
    def needs(name, *, weights=1, shapes=1, gpu=False):
        table = np.ones(weights, np.float32)
        export(lambda p, x: p[x], {"x": "i32[b]"}, table, base=name, buckets={"b": range(1, shapes + 1)})
        deployment = jaxship.deploy(name, "out", gpu=gpu)
        assert container()["resources"]["requests"]["memory"] == f"{deployment.memory_mib}Mi"
        return deployment.gpu_memory_mib or deployment.memory_mib

    least = needs("least")
    assert needs("shapes", shapes=11) - least in (2 * 10 * 16, 2 * 10 * 16 + 1)  # Two versions, and each shape once.
    assert needs("weights", weights=2**21) - least >= 2 * 8 - 1
    assert needs("gpu", weights=2**21, gpu=True) >= 1024 + 2 * 8
    preferred = kubernetes()["Deployment"]["spec"]["template"]["spec"]["affinity"]["nodeAffinity"]
    assert str(jaxship.deploy("gpu", "out").gpu_memory_mib) in str(preferred)


def test_fused_attention_never_gets_an_image_without_cudnn_9():
    def attend(x):
        x = x.astype(jnp.bfloat16)
        return jax.nn.dot_product_attention(x, x, x, implementation="cudnn").astype(jnp.float32)

    export(attend, {"x": "f32[1,64,2,64]"}, attention="fused", target="2.18")
    assert b"__cudnn$fmha" in Path("m/1/saved_model.pb").read_bytes()
    assert jaxship.deploy("m", "out").serving_image == "tensorflow/serving:2.20.0-gpu"
    assert jaxship.deploy("m", "out", gpu=False).serving_image == "tensorflow/serving:2.18.1"
    with pytest.raises(jaxship.JaxshipError, match=r"2\.19\.1-gpu cannot run with its cuDNN 8"):
        jaxship.deploy("m", "out", target="2.19")


@pytest.mark.parametrize(("printed", "expected"), [("2.18.1", "split_count=1"), ("2.17.1", ""), ("9.9.0", "")])
def test_an_installed_server_gets_the_flags_of_its_own_release(printed, expected, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    Path("server").write_text(f"#!/bin/sh\necho 'TensorFlow ModelServer: 0.0.0\nTensorFlow Library: {printed}'\n")
    Path("server").chmod(0o755)
    model("m", target="2.22")
    served = plan.make_plan(["m"], None, False, 1, {}, jaxship.check, in_an_image=False)
    flags = real_server.environment("./server", served).get("XLA_FLAGS", "")
    assert flags.removeprefix("--xla_cpu_parallel_codegen_") == expected


def test_probes_wait_for_every_shape_and_ask_the_model():
    def seconds(name, **options):
        model(name, **options)
        cli("deploy", name, "-o", "out")
        return container()["startupProbe"]["periodSeconds"] * container()["startupProbe"]["failureThreshold"]

    assert seconds("many", buckets={"b": range(1, 401)}) > seconds("m") + 400 * 7
    assert container()["livenessProbe"]["httpGet"] == {"path": "/v1/models/m", "port": 8501}
    assert "httpGet" not in container()["readinessProbe"]  # It would wait behind requests.


def test_a_failed_write_leaves_the_old_files_whole(monkeypatch):
    model("m")
    jaxship.deploy("m", "out")
    before, real = files("out"), Folder.write

    def filling_up(self, name, *rest):
        if name == "kubernetes.yaml":
            raise OSError(28, "No space left on device")
        real(self, name, *rest)

    model("m")
    with monkeypatch.context() as patch, pytest.raises(jaxship.JaxshipError, match="No space"):
        patch.setattr(Folder, "write", filling_up)
        jaxship.deploy("m", "out")
    assert files("out") == before
    Path("out/models.config").write_text("")
    jaxship.deploy("m", "out")
    assert os.listdir("out/image-models/m") == ["2"] and len(os.listdir("out")) == 9


@pytest.mark.parametrize("command", [["rollback", "m"], ["deploy", "m", "-o", "out", "--keep", 3]])
@pytest.mark.parametrize("moment", range(7))
def test_a_prune_at_any_moment_does_no_harm(command, moment, monkeypatch):
    for factor in range(4):
        export(lambda p, x: p * x, {"x": "f32[2]"}, np.float32([factor] * 2))
    real, calls = SavedModel.files, itertools.count()

    def racing(self):
        found = real(self)
        if next(calls) == 3 * moment:
            pruning.prune("m", 2, (), lambda _: True)
        return found

    monkeypatch.setattr(SavedModel, "files", racing)
    cli(*command)
    copy, original = ("m/5", "m/3") if command[0] == "rollback" else ("out/image-models/m/4", "m/4")
    assert files(copy) == files(original)


def test_the_real_server_gets_an_address_and_two_different_ports():
    for port in (0, 8500, 8501):
        address, rest, grpc = real_server.endpoints("localhost", port)
        assert address == "127.0.0.1" and rest == (port or rest) and 0 != rest != grpc != 0
