"""timm/resnet18.a1_in1k in Flax NNX, taking JPEG bytes and returning the top five ImageNet classes.

Its recipe is in pyproject.toml:

    jaxship export resnet18
    jaxship run resnet18 --input jpeg=photo.jpg

It needs flax, huggingface_hub and jaxship's tensorflow extra.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download

import jaxship

SIZE, CROP_SHARE = 224, 0.95
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Unit(nnx.Module):
    """A convolution and its batch normalization."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(outputs, use_running_average=True, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))

    def load(self, weights: dict, conv: str, norm: str) -> None:
        self.conv.kernel = nnx.Param(np.asarray(weights[f"{conv}.weight"]).transpose(2, 3, 1, 0))
        self.norm.scale, self.norm.bias = (
            nnx.Param(np.asarray(weights[f"{norm}.{name}"])) for name in ("weight", "bias")
        )
        self.norm.mean, self.norm.var = (
            nnx.BatchStat(np.asarray(weights[f"{norm}.running_{name}"])) for name in ("mean", "var")
        )


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = outputs // inputs
        self.first, self.second = Unit(inputs, outputs, 3, stride, rngs), Unit(outputs, outputs, 3, 1, rngs)
        self.shortcut = Unit(inputs, outputs, 1, stride, rngs) if stride > 1 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.relu(self.second(jax.nn.relu(self.first(x))) + (self.shortcut(x) if self.shortcut else x))


class ResNet18(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.stem = Unit(3, 64, 7, 2, rngs)
        self.blocks = nnx.List([Block(widths[index], widths[index + 1], rngs) for index in range(8)])
        self.head = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, pixels: jax.Array) -> dict[str, jax.Array]:
        """RGB from 0 to 255, as [batch, 224, 224, 3]."""
        x = jax.nn.relu(self.stem((pixels / 255 - MEAN) / DEVIATION))
        x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        probabilities, classes = jax.lax.top_k(jax.nn.softmax(self.head(jnp.mean(x, (1, 2)))), 5)
        return {"classes": classes, "probabilities": probabilities}


def pretrained() -> ResNet18:
    weights = jaxship.load_params(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    network = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    network.stem.load(weights, "conv1", "bn1")
    for index, block in enumerate(network.blocks):
        name = f"layer{index // 2 + 1}.{index % 2}"
        block.first.load(weights, f"{name}.conv1", f"{name}.bn1")
        block.second.load(weights, f"{name}.conv2", f"{name}.bn2")
        if block.shortcut:
            block.shortcut.load(weights, f"{name}.downsample.0", f"{name}.downsample.1")
    network.head.kernel, network.head.bias = (
        nnx.Param(np.asarray(weights["fc.weight"]).T),
        nnx.Param(np.asarray(weights["fc.bias"])),
    )
    return network


def model() -> jaxship.Model:
    import tensorflow as tf

    def decode(jpeg: tf.Tensor) -> tf.Tensor:
        """Scale the shorter side, and take the middle."""
        image = tf.io.decode_jpeg(jpeg, channels=3, dct_method="INTEGER_ACCURATE")
        shape = tf.cast(tf.shape(image)[:2], tf.float32)
        scaled = tf.cast(tf.round(shape * int(SIZE / CROP_SHARE) / tf.reduce_min(shape)), tf.int32)
        image = tf.image.resize(image, scaled, "bicubic", antialias=True)
        top, left = tf.unstack((scaled - SIZE + 1) // 2)
        return tf.ensure_shape(image[top : top + SIZE, left : left + SIZE], (SIZE, SIZE, 3))

    preprocess = jaxship.tf.Processor(
        lambda jpeg: tf.map_fn(decode, jpeg, fn_output_signature=tf.float32), {"jpeg": "string[b]"}
    )
    return jaxship.Model(pretrained(), inputs={"pixels": f"f32[b,{SIZE},{SIZE},3]"}, preprocess=preprocess)
