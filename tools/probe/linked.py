"""The ops that the official images link, read from the wheels of the same versions of those packages."""

from jaxship.formats import wire_pb2 as wire
from jaxship.runtime import linked_ops
from jaxship.runtime.process import Runtime

_TEXT = "tensorflow-text"
_FORESTS = "tensorflow-decision-forests"

BUILT_FOR = {
    (_TEXT, "2.12.1"): "2.12.1",
    (_TEXT, "2.20.0"): "2.20.0",
    (_FORESTS, "1.3.0"): "2.12.1",
}
"""For each version of a package that an image links, the TensorFlow that its wheel loads into."""
WHEELS = {
    "2.14.1": {_TEXT: "2.14.0", _FORESTS: "1.6.0"},
    "2.15.1": {_TEXT: "2.15.0", _FORESTS: "1.8.1"},
    "2.16.2": {_TEXT: "2.16.1", _FORESTS: "1.9.2"},
    "2.17.1": {_TEXT: "2.17.0", _FORESTS: "1.10.1"},
    "2.18.1": {_TEXT: "2.18.1", _FORESTS: "1.11.0"},
    "2.19.1": {_TEXT: "2.19.0", _FORESTS: "1.12.0"},
    "2.20.0": {_TEXT: "2.20.0"},
    "2.21.0": {_TEXT: "2.21.1"},
    "2.22.0": {_TEXT: "2.22.0"},
}
"""For each release, the wheels of those packages that were built for it."""


def ops(package: str, version: str) -> wire.OpList:
    """The ops that a package adds to TensorFlow's."""
    runtime = Runtime(BUILT_FOR[package, version], xla_flags=())
    with runtime.start() as process:
        own = {op.name for op in process.load_ops([]).op}
        every = process.load_ops(linked_ops.libraries(package, version, runtime.libraries()[0].parent))
    return wire.OpList(op=[op for op in every.op if op.name not in own])
