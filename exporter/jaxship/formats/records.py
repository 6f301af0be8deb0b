"""TFRecord files of PredictionLog: TF Serving's warmup requests, and our probes, which add the response."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError, EncodeError

from jaxship.core import Array, JaxshipError
from jaxship.formats import checksum, tensors
from jaxship.formats import wire_pb2 as wire


@dataclass(frozen=True)
class Probe:
    """One request to a signature, and JAX's answer where it is known."""

    signature: str
    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array] = field(default_factory=dict)


def encode(probes: Iterable[Probe]) -> Iterator[bytes]:
    for probe in probes:
        log = wire.PredictionLog()
        log.predict_log.request.model_spec.signature_name = probe.signature
        for name, array in probe.inputs.items():
            log.predict_log.request.inputs[name].CopyFrom(tensors.to_proto(array))
        for name, array in probe.outputs.items():
            log.predict_log.response.outputs[name].CopyFrom(tensors.to_proto(array))
        try:
            data = log.SerializeToString(deterministic=True)
        except EncodeError:
            raise JaxshipError(f"a request to signature {probe.signature!r} is over protobuf's 2 GiB") from None
        length = struct.pack("<Q", len(data))
        yield length + checksum.masked(length) + data + checksum.masked(data)


def decode(data: bytes, what: str) -> Iterator[Probe]:
    position = 0
    while position < len(data):
        header = data[position : position + 8]
        end = position + 12 + int.from_bytes(header, "little")
        record = data[position + 12 : end]
        if (
            checksum.masked(header) != data[position + 8 : position + 12]
            or checksum.masked(record) != data[end : end + 4]
        ):
            raise JaxshipError(f"{what} is truncated or corrupt at byte {position}")
        position = end + 4
        try:
            log = wire.PredictionLog.FromString(record).predict_log
        except DecodeError:
            raise JaxshipError(f"{what} holds a record that is not a PredictionLog") from None
        if log.HasField("request"):  # Other exporters may also store classify and regress requests.
            yield Probe(
                log.request.model_spec.signature_name or "serving_default",
                {name: tensors.from_proto(proto) for name, proto in sorted(log.request.inputs.items())},
                {name: tensors.from_proto(proto) for name, proto in sorted(log.response.outputs.items())},
            )
