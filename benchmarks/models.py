"""The models, each as `fn(params, *inputs)` over a safetensors file, which every exporter reads the same way."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import made_up

SYNTHETIC = {"100 MiB": (25, 1024), "1 GiB": (64, 2048), "24 layers": (24, 64), "240 layers": (240, 64)}
PRETRAINED = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "ResNet-18": "timm/resnet18.a1_in1k",
    "DistilGPT-2": "distilbert/distilgpt2",
}
RESIZED = {"ResNet-18 of any size": "ResNet-18", "DistilGPT-2 to 64": "DistilGPT-2"}
"""The pretrained models that are also measured under other bounds."""
NAMES = [*PRETRAINED, *SYNTHETIC, *RESIZED, "Pooled convolution", "Ranker"]
MADE_UP: dict[str, made_up.Shapes] = {
    "Ranker": made_up.ranker_shapes(),
    "BERT-base": made_up.bert_shapes(layers=12, width=768),
    "BERT-tiny": made_up.bert_shapes(layers=2, width=128),
    "Pooled convolution": {"first": (5, 32, 64), "second": (5, 64, 64)},
    "12 scanned layers": {"stack": (12, 1024, 1024)},
}
"""The shapes of the models that only have random weights."""


@dataclass(frozen=True)
class Benchmark:
    fn: Callable[..., Any]
    inputs: Mapping[str, tuple[str, tuple[int | str, ...]]]
    constraints: tuple[str, ...] = ()

    def request(self, batch: int, length: int = 16) -> dict[str, np.ndarray]:
        sizes = {"b": batch, "s": length}
        return {
            name: np.ones([sizes.get(dim, dim) for dim in shape], dtype) for name, (dtype, shape) in self.inputs.items()
        }


def _stack(params: Mapping[str, Any], x: Any) -> dict[str, Any]:
    """Residual layers with PyTorch's [out, in] weights."""
    for layer in range(len(params) // 2):
        x = x + jax.numpy.tanh(x @ params[f"{layer}.weight"].T + params[f"{layer}.bias"])
    return {"y": x}


def _resnet(params: Mapping[str, Any], x: Any) -> dict[str, Any]:
    """The network of examples/resnet18.py, with no framework to import, from timm's own layout."""

    def unit(x: Any, conv: str, norm: str, stride: int) -> Any:
        kernel = params[f"{conv}.weight"]
        x = jax.lax.conv_general_dilated(
            x, kernel, (stride,) * 2, [(kernel.shape[-1] // 2,) * 2] * 2, dimension_numbers=("NHWC", "OIHW", "NHWC")
        )
        scale = params[f"{norm}.weight"] * jax.lax.rsqrt(params[f"{norm}.running_var"] + 1e-5)
        return x * scale + (params[f"{norm}.bias"] - params[f"{norm}.running_mean"] * scale)

    x = jax.nn.relu(unit(x, "conv1", "bn1", 2))
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        stride = 2 if f"{name}.downsample.0.weight" in params else 1
        y = unit(jax.nn.relu(unit(x, f"{name}.conv1", f"{name}.bn1", stride)), f"{name}.conv2", f"{name}.bn2", 1)
        x = jax.nn.relu(y + (unit(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride > 1 else x))
    return {"logits": x.mean((1, 2)) @ params["fc.weight"].T + params["fc.bias"]}


def benchmark(name: str) -> Benchmark:
    tokens = {"ids": ("int32", ("b", "s")), "mask": ("int32", ("b", "s"))}
    if name == "MiniLM":
        from examples.minilm import embed

        return Benchmark(embed, tokens, ("s <= 512",))
    if name.startswith("DistilGPT-2"):
        from examples.distilgpt2 import generate

        return Benchmark(generate, tokens, ("s <= 64" if name in RESIZED else "s <= 1008",))
    if name == "Pooled convolution":
        return Benchmark(made_up.pooled, {"x": ("float32", ("b", "s", 32))}, ("s <= 512",))
    if name == "ResNet-18 of any size":
        bounds = ("h >= 64", "h <= 320", "w >= 64", "w <= 320")
        return Benchmark(_resnet, {"x": ("float32", ("b", "h", "w", 3))}, bounds)
    if name in ("BERT-base", "BERT-tiny"):
        return Benchmark(made_up.bert, tokens, ("s <= 512",))
    if name == "Ranker":
        ids = dict.fromkeys(made_up.RANKER_IDS, ("int32", ("b",)))
        return Benchmark(made_up.ranker, ids | dict.fromkeys(made_up.RANKER_NUMBERS, ("float32", ("b",))))
    if name == "12 scanned layers":
        return Benchmark(made_up.scanned, {"x": ("float32", ("b", MADE_UP[name]["stack"][-1]))})
    if name == "ResNet-18":
        return Benchmark(_resnet, {"x": ("float32", ("b", 224, 224, 3))})
    return Benchmark(_stack, {"x": ("float32", ("b", SYNTHETIC[name][1]))})


def weights_file(name: str, scratch: Path) -> Path:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import save_file

    name = RESIZED.get(name, name)
    if name in PRETRAINED:
        return Path(hf_hub_download(PRETRAINED[name], "model.safetensors"))
    if name in MADE_UP:
        return random_weights(name, scratch)
    (layers, width), path = SYNTHETIC[name], scratch / f"{name}.safetensors"
    if not path.exists():
        matrix = np.random.default_rng(0).standard_normal((width, width), np.float32) / width
        save_file(
            {
                f"{i}.{kind}": value + i / 1e6
                for i in range(layers)
                for kind, value in (("weight", matrix), ("bias", matrix[0]))
            },
            path,
        )
    return path


def _shapes(name: str) -> dict[str, tuple[int, ...]]:
    """Of the weights that a pretrained or a made-up model's function uses."""
    if name in MADE_UP:
        return MADE_UP[name]
    shapes: dict[str, tuple[int, ...]] = {}

    def layer(prefix: str, *shape: int, width: int = 0, parts: tuple[str, ...] = ("bias",)) -> None:
        shapes.update({f"{prefix}.weight": shape} | {f"{prefix}.{part}": (width or shape[0],) for part in parts})

    if name == "MiniLM":
        for table, rows in (("word", 30522), ("position", 512), ("token_type", 2)):
            layer(f"embeddings.{table}_embeddings", rows, 384, parts=())
        layer("embeddings.LayerNorm", 384)
        for block in (f"encoder.layer.{index}" for index in range(6)):
            for part in ("self.query", "self.key", "self.value", "output.dense"):
                layer(f"{block}.attention.{part}", 384, 384)
            layer(f"{block}.intermediate.dense", 1536, 384)
            layer(f"{block}.output.dense", 384, 1536)
            layer(f"{block}.attention.output.LayerNorm", 384)
            layer(f"{block}.output.LayerNorm", 384)
    elif name == "DistilGPT-2":
        layer("transformer.wte", 50257, 768, parts=())
        layer("transformer.wpe", 1024, 768, parts=())
        layer("transformer.ln_f", 768)
        matrices = {
            "attn.c_attn": (768, 2304),
            "attn.c_proj": (768, 768),
            "mlp.c_fc": (768, 3072),
            "mlp.c_proj": (3072, 768),
        }
        for index, (part, shape) in itertools.product(range(6), (matrices | {"ln_1": (768,), "ln_2": (768,)}).items()):
            layer(f"transformer.h.{index}.{part}", *shape, width=shape[-1])
    else:
        units = [("conv1", "bn1", 64, 3, 7)]
        for stage, block in itertools.product(range(1, 5), range(2)):
            at, wide = f"layer{stage}.{block}", 32 * 2**stage
            given = wide // 2 if stage > 1 and not block else wide
            units += [(f"{at}.conv1", f"{at}.bn1", wide, given, 3), (f"{at}.conv2", f"{at}.bn2", wide, wide, 3)]
            units += [(f"{at}.downsample.0", f"{at}.downsample.1", wide, given, 1)] * (given != wide)
        for conv, norm, wide, given, size in units:
            layer(conv, wide, given, size, size, parts=())
            layer(norm, wide, parts=("bias", "running_mean", "running_var"))
        layer("fc", 1000, 512)
    return shapes


def random_weights(name: str, scratch: Path) -> Path:
    """Scales and variances are near one, and the rest near zero."""
    from safetensors.numpy import save_file

    random, path = np.random.default_rng(0), scratch / f"{name}.safetensors"
    if path.exists():
        return path
    arrays = {
        key: random.standard_normal(shape, np.float32) / 50 + (len(shape) == 1 and key.endswith(("weight", "var")))
        for key, shape in _shapes(name).items()
    }
    save_file(arrays, path)
    return path
