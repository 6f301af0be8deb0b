"""The registry's XLA flags, in each release's real library."""

import dataclasses

import psutil
import pytest

from jaxship.runtime.process import Runtime
from jaxship_versions import all_targets
from tools.probe import flags
from tools.probe.measure import failure
from tools.probe.programs import Program

every_target = pytest.mark.parametrize("target", all_targets(), ids=lambda target: target.name)


@every_target
def test_a_release_runs_under_all_of_its_flags_and_not_under_an_unknown_one(target):
    def fails(*xla_flags):
        with Runtime(target.release, xla_flags=xla_flags).start() as process:
            return failure(Program(lambda x: x + 1), process, target.bytecode_version, target.highest_version)

    assert not fails(*target.xla_flags_for(gpu=True))
    assert "crashed" in fails("--xla_no_such_flag")


def test_a_runtime_gets_the_targets_flags_and_no_inherited_ones(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_no_such_flag")
    with Runtime.of("tf-2.18").start() as process:
        assert process.version
        given = psutil.Process(process.child.process.pid).environ()["XLA_FLAGS"]
    assert given == "--xla_cpu_parallel_codegen_split_count=1"


@pytest.mark.long
@every_target
def test_a_shape_takes_the_mappings_that_are_recorded(target):
    runtime = Runtime(target.release)
    mappings = flags.mappings_per_shape(runtime, target.bytecode_version)
    assert mappings <= target.mappings_per_shape + 3  # The allocator's own come and go.
    if target.xla_flags["cpu"]:
        without = dataclasses.replace(runtime, xla_flags=())
        assert flags.mappings_per_shape(without, target.bytecode_version) > 2 * mappings
