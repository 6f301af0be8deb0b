"""Our schema, bundle and records against TensorFlow's own descriptors and readers."""

import importlib
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from helpers import OLDEST, assert_close, call, export, randn, variables
from jaxship.capture.weights.memory import HostArray
from jaxship.core import dtypes
from jaxship.formats import bundle, records, table, tensors
from jaxship.formats import wire_pb2 as wire
from jaxship.formats.storage.folder import Folder

ROOTS = {
    "ConfigProto": "tensorflow.core.protobuf.config_pb2",
    "RunOptions": "tensorflow.core.protobuf.config_pb2",
    "SavedModel": "tensorflow.core.protobuf.saved_model_pb2",
    "SavedObjectGraph": "tensorflow.core.protobuf.saved_object_graph_pb2",
    "Example": "tensorflow.core.example.example_pb2",
    "VariableDef": "tensorflow.core.framework.variable_pb2",
    "BundleHeaderProto": "tensorflow.core.protobuf.tensor_bundle_pb2",
    "BundleEntryProto": "tensorflow.core.protobuf.tensor_bundle_pb2",
    "PredictionLog": "tensorflow_serving.apis.prediction_log_pb2",
    "ModelServerConfig": "tensorflow_serving.config.model_server_config_pb2",
}
DTYPES = [dtype for number in range(40) if (dtype := dtypes.from_enum(number)) is not None and dtype != dtypes.STRING]
any_array = st.builds(
    lambda dtype, shape, seed: np.random.default_rng(seed).integers(0, 100, shape).astype(dtype),
    st.sampled_from(DTYPES),
    arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4),
    st.integers(0, 99),
)


def test_schema_matches_tensorflow_field_by_field():
    seen = set()

    def compare(ours, theirs):
        seen.add(ours.name)
        for field in ours.fields:
            if field.number > 1000:  # One of our own, which others skip.
                assert field.number not in theirs.fields_by_number
                continue
            other = theirs.fields_by_name[field.name]
            kind = FieldDescriptor.TYPE_INT32 if other.enum_type else other.type
            if field.name == "object_graph_def":  # It is parsed only where it is needed, and bytes are framed alike.
                kind = FieldDescriptor.TYPE_BYTES
            assert (field.number, field.type, field.is_repeated) == (other.number, kind, other.is_repeated), (
                field.full_name
            )
            assert bool(field.containing_oneof) == bool(other.containing_oneof), field.full_name
            if field.message_type and (
                field.message_type.name not in seen or field.message_type.name.endswith("Entry")
            ):
                compare(field.message_type, other.message_type)

    for name, module in ROOTS.items():
        compare(getattr(wire, name).DESCRIPTOR, getattr(importlib.import_module(module), name).DESCRIPTOR)
    assert set(wire.DESCRIPTOR.message_types_by_name) - seen == set()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtype_numbers(dtype):
    assert dtypes.to_enum(dtype) == tf.as_dtype(dtype).as_datatype_enum


def write_bundle(folder, values):
    for name, chunks in bundle.files({name: HostArray(np.asarray(x), name) for name, x in values.items()}).items():
        Folder(Path(folder)).write(name, chunks)


@given(
    st.dictionaries(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1), any_array, max_size=12)
)
def test_tensorflow_reads_any_bundle(values):
    with tempfile.TemporaryDirectory() as folder:
        write_bundle(folder, values)
        read = variables(folder)
    assert set(read) == set(values)
    for name, value in values.items():
        np.testing.assert_array_equal(read[name], value, strict=True)


def test_thousands_of_variables():
    values = {f"layer {i}/{'w' * (i % 90)}": np.full(i % 4, i, np.int32) for i in range(5000)}
    write_bundle(".", values)
    read = variables(".")
    assert all(np.array_equal(read[name], value) for name, value in values.items()) and len(read) == 5000


def test_we_read_tensorflows_index():
    tf.raw_ops.SaveV2(
        prefix="v",
        tensor_names=[f"shared/prefix/{i}" for i in range(40)],
        shape_and_slices=[""] * 40,
        tensors=[tf.ones(i) for i in range(40)],
    )
    rows = table.read_table(Path("v.index").read_bytes())
    assert [wire.BundleEntryProto.FromString(rows[b"shared/prefix/%d" % i]).size for i in range(40)] == [
        4 * i for i in range(40)
    ]


@given(any_array, st.booleans())
def test_tensors_round_trip_through_tensorflow(value, repeated):
    value = np.broadcast_to(np.ones((), value.dtype), value.shape) if repeated else np.asarray(value)
    proto = tensors.to_proto(value)
    np.testing.assert_array_equal(
        tf.io.parse_tensor(proto.SerializeToString(), tf.as_dtype(value.dtype)).numpy(), value, strict=True
    )
    np.testing.assert_array_equal(tensors.from_proto(proto), value, strict=True)


def test_records_are_tf_servings():
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    Path("r").write_bytes(
        b"".join(records.encode([records.Probe("s", {"x": randn(2), "t": np.array([b"\0a"], object)})] * 2))
    )
    logs = [PredictionLog.FromString(record.numpy()).predict_log.request for record in tf.data.TFRecordDataset("r")]
    assert [log.model_spec.signature_name for log in logs] == ["s", "s"]
    assert_close(tf.make_ndarray(logs[0].inputs["x"]), randn(2))
    assert logs[0].inputs["t"].string_val == [b"\0a"]


def test_python_loader_opens_two_models_side_by_side():
    def load(scale):
        params = {"a b/\u00e9": np.float32(scale), "A b/\u00e9": np.ones(2, np.float32), "_": np.int32(1)}
        path = export(
            lambda p, x: {"y": x * p["a b/\u00e9"] + x[:, :1] * p["A b/\u00e9"] * p["_"]},
            {"x": "f32[b,2]"},
            params,
            fold=False,
        ).path
        return tf.saved_model.load(str(path))

    first, second = load(2), load(3)
    assert len(first.variables) == 3
    assert_close(
        [model.signatures["serving_default"](x=tf.ones((5, 2)))["y"] for model in (first, second)],
        [np.full((5, 2), 3.0), np.full((5, 2), 4.0)],
    )


def test_a_model_with_many_variables_of_every_dtype_runs():
    params = {
        f"{dtype}/{i}": np.full((i % 3,) * (i % 2), i % 2 + 1).astype(dtype) for dtype in DTYPES for i in range(20)
    }
    outputs = call(export(lambda p: p, {}, params, target=OLDEST, x64=True, half_io=True))
    for name, value in params.items():
        np.testing.assert_array_equal(outputs[name], value, strict=True)
