import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxship
from helpers import SPREAD, assert_close, call, export, line_of, long, module_of, python, quick, randn, variables, write
from jaxship.formats import SavedModel
from jaxship.formats.graph import HOST

PARAMS = {"tables": {"flat": randn(37, 8), "stack": randn(3, 37, 8)}, "offsets": np.int32([0, 5, 30]), "w": randn(8)}
IDS = np.int32([[0, 36, 37], [-1, -37, -38], [2**31 - 1, -(2**31), 12], [5, 1000, -1000]])


def reads(params, ids):
    flat = params["tables"]["flat"]
    stack = params["tables"]["stack"]
    mixed = ids.astype(jnp.uint32) * jnp.uint32(2654435761)
    return {
        "indexed": flat[ids] @ params["w"],
        "filled": jnp.take(flat, ids, axis=0, fill_value=7),
        "clipped": jnp.take(flat, ids[:, 1], axis=0, mode="clip"),
        "unsigned": flat.at[mixed].get(mode="fill", fill_value=3) + flat[mixed],
        "narrow": jnp.take(flat, ids.astype(jnp.int8), axis=0, fill_value=2),
        "hashed": flat[(mixed ^ (mixed >> 15)) % 37],
        "offset": flat[ids % 7 + params["offsets"]],
        "crossed": flat[jnp.stack([ids[:, 0] * 31 + ids[:, 2], ids.sum(1)], 1) // 3 % 37],
        "remapped": flat[jnp.array([3, 1, 4])[ids]],
        "columns": flat[ids[:, 1:]] + flat[ids[:, np.array([2, 0])]] + flat[ids[:, -1:]],
        "cast": flat.astype(jnp.bfloat16)[ids].astype(jnp.float32),
        "element": flat[ids, ids % 8],
        "by_column": stack[jnp.arange(3), ids],
        "mapped": jax.vmap(lambda table, column: table[column], (0, 1), 1)(stack, ids),
        "one_of_a_stack": stack[1][ids[:, 0]],
    }


@pytest.mark.parametrize("release", SPREAD)
def test_each_kind_of_read_gives_jaxs_rows_in_and_out_of_range(release):
    result = export(reads, {"ids": "i32[b,3]"}, PARAMS, host_weights="tables", buckets={"b": [8]}, target=release)
    assert_close(call(result, ids=IDS), jax.jit(reads)(PARAMS, IDS))

    model = SavedModel(result)
    info = model.signatures["serving_default"]
    assert sorted(info.host_weights) == ["tables/flat", "tables/stack"]
    assert "37x8" not in str(module_of(result))
    nodes = model.meta.graph_def.node
    assert {node.device for node in nodes if node.name.startswith("tables/")} == {HOST}
    assert {node.op for node in nodes if "tables/flat/read" in node.input} == {"SaveV2"}


@pytest.mark.parametrize("release", SPREAD)
@pytest.mark.parametrize(
    "name", ["int32", *map(long, ["uint32", "int8", "uint8", "int16", "uint16", "int64", "uint64"])]
)
def test_ids_follow_jaxs_integer_arithmetic(name, release):
    dtype = np.dtype(name)
    bounds = np.iinfo(dtype)
    edges = np.array([0, 1, 2, 7, -1, -3, bounds.bits - 1, bounds.bits, 100]).astype(dtype)
    edges = np.concatenate([edges, np.array([bounds.min, bounds.max], dtype)])
    x, y = (each.ravel() for each in np.meshgrid(edges, edges))
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, jnp.remainder, jnp.floor_divide]
    binary += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, lax.bitwise_and, lax.bitwise_or]
    binary += [lax.bitwise_xor, lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne]

    def compute(table, x, y):
        results = [operation(x, y).astype(dtype) for operation in binary]
        results += [-x, ~x, abs(x), jnp.sign(x), x**3, x * x, x // 3, x % 5, x >> 2, x << 3, lax.clamp(y, x, y + 3)]
        wide = jnp.stack(results, 1)
        wide = jnp.concatenate([wide, wide.sum(1, dtype, keepdims=True), wide.max(1, keepdims=True)], 1)
        return table[lax.bitcast_convert_type(wide, np.uint8).astype(np.int32)]

    table = np.arange(256, dtype=np.float32)
    specs = dict.fromkeys("xy", f"{name}[{len(x)}]")
    result = export(compute, specs, table, host_weights="*", x64=dtype.itemsize == 8, target=release)
    with jax.enable_x64(dtype.itemsize == 8):
        assert_close(call(result, x=x, y=y), jax.jit(compute)(table, x, y))


@pytest.mark.long
def test_a_scalar_id_and_ids_sent_as_floats():
    def compute(table, user, items):
        return {"user": table[user], "items": table[items.astype(np.int32)]}

    table = PARAMS["tables"]["flat"]
    result = export(compute, {"user": "i32[]", "items": "f32[n]"}, table, host_weights="*", verify=True)
    items = np.float32([1.9, -1.9, np.nan, np.inf, -1e30])
    for user in np.int32([3, -2, 99]):
        assert_close(call(result, user=user, items=items), jax.jit(compute)(table, user, items))


@pytest.mark.parametrize(("dtype", "error"), [long("bfloat16", 0.02), long("float16", 0.002), long("int8", 0.02)])
def test_tables_are_stored_in_fewer_bits(dtype, error):
    def compute(params, ids):
        return params["tables"]["flat"][ids]

    options = {"host_weights": "flat", "weights_dtype": dtype, "buckets": {"b": [4]}, "verify": True}
    result = export(compute, {"ids": "i32[b,3]"}, PARAMS, **options)
    assert variables(result)["tables/flat"].dtype.name == dtype
    assert_close(call(result, ids=IDS), jax.jit(compute)(PARAMS, IDS), error)
    assert 0 < result.drift["output_0"] < error


def tied(params, ids):
    return params["flat"][ids] @ params["flat"].T


def in_a_loop(params, ids):
    return lax.map(lambda row: params["flat"][row], ids)


def by_columns(params, ids):
    return params["flat"][:, ids]


def by_floats(params, ids):
    return params["flat"][jnp.sqrt(ids).astype(np.int32)]


def along_a_history(params, ids):
    return params["flat"][ids.max(1, initial=0)]


@quick
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (tied, "operand of transpose"),
        (in_a_loop, "loop"),
        (by_columns, "not whole rows"),
        (by_floats, "no rule gives exactly"),
        (along_a_history, "along h while the rows"),
    ],
)
def test_any_other_use_is_refused_with_its_line(function, message):
    with pytest.raises(jaxship.JaxshipError, match=message) as refusal:
        export(function, {"ids": "i32[b,h]"}, PARAMS["tables"], host_weights="flat", tf_example=True)
    assert refusal.value.location.endswith(line_of(function))


@quick
def test_a_pattern_that_fits_nothing_lists_the_weights():
    with pytest.raises(jaxship.JaxshipError, match=r"(?s)no weight matches.*tables/stack"):
        export(reads, {"ids": "i32[b,3]"}, PARAMS, host_weights="embed*")


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"weights_dtype": "int8"}, {"verify": True}])
def test_the_exports_memory_does_not_grow_with_the_tables(options):
    from safetensors.numpy import save_file

    def peak_mib(rows):
        save_file({"table": np.ones((rows, 64), np.float32)}, "w.safetensors")
        code = f"""
            import jaxship
            weights = jaxship.load_params("w.safetensors")
            model = jaxship.Model(lambda p, ids: p["table"][ids].sum(1), weights, dict(ids="i32[b,h]"))
            jaxship.export(model, "m", host_weights="table", tf_example=True, **{options})
            print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        """
        return int(python(code)) / 1024

    assert peak_mib(2**21) < peak_mib(2**10) + 128


@pytest.mark.long
@pytest.mark.parametrize("framework", ["linen", "nnx", "keras"])
def test_the_embedding_layers_of_frameworks(framework):
    ids = np.int32([[0, 36], [5, -1]])
    params = None
    if framework == "linen":
        from flax import linen

        layer = linen.Embed(37, 4, dtype=jnp.bfloat16)
        params = layer.init(jax.random.key(0), ids)
        expected = layer.apply(params, ids).astype(np.float32)
    elif framework == "nnx":
        from flax import nnx

        layer = nnx.Embed(37, 4, rngs=nnx.Rngs(0))
        expected = layer(ids)
    else:
        import keras

        layer = keras.Sequential([keras.Input((2,), dtype="int32"), keras.layers.Embedding(37, 4)])
        expected = layer(ids)
    result = export(layer, {"ids": "i32[b,2]"}, params, host_weights="embedding*", buckets={"b": [4]})
    assert_close(call(result, ids=ids), expected)
    assert "37x4" not in str(module_of(result))


def test_a_vocabulary_that_is_longer_than_its_table_is_clamped_as_in_jax():
    def compute(params, short, long):
        return params["flat"][short] + params["flat"][long]

    write("short.txt", "\n".join(map(str, range(36))))
    write("long.txt", "\n".join(map(str, range(37))))
    options = {"vocabulary": {"short": "short.txt", "long": "long.txt"}, "buckets": {"b": [2]}}
    result = export(compute, {"short": "i32[b]", "long": "i32[b]"}, PARAMS["tables"], host_weights="flat", **options)
    answer = call(result, short=np.array([b"35", b"?"], object), long=np.array([b"36", b"0"], object))
    assert_close(answer, jax.jit(compute)(PARAMS["tables"], np.int32([36, 0]), np.int32([37, 1])))


@quick
@pytest.mark.parametrize("dtype", [None, "int8"])
def test_nan_in_a_host_table_stops_the_export(dtype):
    table = randn(37, 8)
    table[20, 3] = np.nan
    with pytest.raises(jaxship.JaxshipError, match="NaN in weight 'table'"):
        export(lambda p, x: p["table"][x], {"x": "i32[b]"}, {"table": table}, host_weights="table", weights_dtype=dtype)
