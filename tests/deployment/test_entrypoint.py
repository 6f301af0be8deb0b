"""The container's entrypoint, run for real around a stand-in for the server, and around TensorFlow's loader."""

import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml

import jaxship
from helpers import export, wait_until
from jaxship.formats import SavedModel
from jaxship.runtime.process import Runtime, RuntimeFailure, TensorFlow

ENTRY = b"\x0a\x01k" + b"\x12\x02hl" + b"\x1a\x80\x08" + b"c" * 1024
"""A key, a program and code, framed as protobuf frames them."""


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    """The model, and the container of its Deployment."""
    folder = tmp_path_factory.mktemp("deployed")
    model = export(lambda x: x * 2, {"x": "f32[2]"}, base=folder / "m")
    jaxship.deploy(folder / "m", folder / "out", gpu=False)
    deployment, *_ = yaml.safe_load_all((folder / "out/kubernetes.yaml").read_text())
    return SavedModel(model), deployment["spec"]["template"]["spec"]["containers"][0]


@pytest.fixture
def start(deployed, tmp_path):
    """Starts the entrypoint with a script in the server's place, and the cache's volume at `cache`."""
    _, container = deployed
    mount = container["volumeMounts"][0]["mountPath"]
    environment = {each["name"]: each["value"].replace(mount, f"{tmp_path}/cache") for each in container["env"]}
    environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    Path("cache").mkdir()

    def start(script, **more):
        program(container["command"][-1], script)
        # A shell cannot trap a signal that it inherits as ignored, as SIGINT is where tests run in the background.
        command = ["env", "--default-signal=INT", *container["command"], *container["args"]]
        return subprocess.Popen(command, env=environment | more, stdout=subprocess.PIPE, text=True)

    return start


def program(name, script):
    Path(name).write_text(f"#!/bin/sh\n{script}\n")
    Path(name).chmod(0o755)


def cache_folder(start, **more):
    """The folder that the server is told to use, if any."""
    with start('echo "$TF_XLA_FLAGS"', **more) as entrypoint:
        _, _, folder = entrypoint.stdout.read().strip().partition("--tf_xla_persistent_cache_directory=")
    assert entrypoint.returncode == 0
    return Path(folder) if folder else None


def test_the_server_gets_its_arguments(start, deployed):
    with start('printf "%s\\n" "$@"') as entrypoint:
        assert entrypoint.stdout.read().splitlines() == deployed[1]["args"]


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_everything(start, sent):
    with start("echo up; exec sleep 600") as entrypoint:
        assert entrypoint.stdout.readline() == "up\n"
        shell = psutil.Process(entrypoint.pid)
        wait_until(lambda: len(shell.children(recursive=True)) == 3)  # The server, and what prunes, with its sleep.
        children = shell.children(recursive=True)
        entrypoint.send_signal(sent)
        assert entrypoint.wait(60) == 0
    wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))


def test_the_cache_is_apart_by_hardware_and_flags(start):
    def folder(gpu, **more):
        program("nvidia-smi", f"echo {gpu}")
        return cache_folder(start, **more)

    first = folder("H100")
    assert first.name.startswith("2.18.1-") and first == folder("H100")
    assert len({first, folder("A100"), folder("H100", XLA_FLAGS="")}) == 3


def test_only_whole_entries_are_kept(start):
    folder = cache_folder(start)
    damaged = [ENTRY[:length] for length in (0, 1, 3, 7, 9, 10, 500, len(ENTRY) - 1)]
    damaged += [ENTRY + b"x", bytes(len(ENTRY)), ENTRY[:100].ljust(len(ENTRY), b"\0")]
    for index, content in enumerate(damaged):
        (folder / f"{index}.pb").write_bytes(content)
    (folder / "whole.pb").write_bytes(ENTRY)
    assert cache_folder(start) == folder and os.listdir(folder) == ["whole.pb"]


def test_the_oldest_entries_go_at_the_limit_and_nothing_else_does(start):
    folder = cache_folder(start)
    paths = [Path("cache/mine/a.pb"), Path("cache/2.17.1-gpu-0a/a.pb"), folder / "b b.tmp", folder / "c.tmp"]
    for age, path in enumerate(reversed(paths)):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(600_000))
        os.utime(path, (time.time() - 100 * age,) * 2)
    cache_folder(start, XLA_CACHE_MIB="1")
    assert [path.exists() for path in paths] == [True, False, False, True]


def test_the_limit_holds_while_the_server_runs(start):
    program("sleep", "exec /bin/sleep 0.05")
    script = 'entry="${TF_XLA_FLAGS##*=}/a.pb"; head -c 2000000 /dev/zero > "$entry"; '
    with start(script + 'while [ -e "$entry" ]; do sleep; done', XLA_CACHE_MIB="1") as entrypoint:
        try:
            assert entrypoint.wait(60) == 0
        finally:
            entrypoint.terminate()


def test_a_volume_that_is_full_or_cannot_be_written_is_not_used(start):
    program("df", "echo header; echo volume 100 100 0")
    assert cache_folder(start) is None
    Path("df").unlink()
    Path("cache").rename("gone")
    Path("cache").touch()  # Permissions would not stop root.
    assert cache_folder(start) is None


@pytest.mark.parametrize(
    ("failure", "starts", "status", "kept"),
    [("exit 255", 2, 0, False), ("kill -SEGV $$", 1, 139, False), ("kill -KILL $$", 1, 137, True)],
)
def test_a_failure_empties_the_cache_and_a_failed_start_is_repeated(start, failure, starts, status, kept):
    entry = cache_folder(start) / "a.pb"
    entry.write_bytes(ENTRY)
    with start(f'ulimit -c 0; echo up; [ -z "$TF_XLA_FLAGS" ] || {failure}') as entrypoint:
        assert entrypoint.stdout.read().count("up") == starts
    assert (entrypoint.returncode, entry.exists()) == (status, kept)


def test_a_server_that_cannot_start_at_all_fails_the_container(start):
    with start("exit 255") as entrypoint:
        assert entrypoint.wait(60) == 255


def test_the_loader_starts_after_its_entry_was_cut_short(start, deployed):
    model, _ = deployed

    def environment():
        with start("env -0") as entrypoint:
            return dict(line.split("=", 1) for line in entrypoint.stdout.read().split("\0") if line)

    def answer(variables):
        with TensorFlow(Runtime().for_model(model), variables) as process:
            signature = model.meta.signature_def["serving_default"]
            (doubled,) = process.load(model.folder).call(signature, {"x": np.ones(2, np.float32)}).values()
            return doubled.tolist()

    assert answer(environment()) == [2, 2]
    (entry,) = Path("cache").glob("*/*.pb")
    unchecked = environment()
    os.truncate(entry, entry.stat().st_size // 2)  # It was whole, so it is still there.
    with pytest.raises(RuntimeFailure):
        answer(unchecked)
    assert answer(environment()) == [2, 2]
