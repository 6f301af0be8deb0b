"""TF Serving's official images, which are not built as the wheels are. They are read from `images.json`."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_REPOSITORY = "tensorflow/serving"
_CUDNN_WITH_ATTENTION = 9
"""XLA refuses cuDNN's attention call if it was built with an older major version."""


@dataclass(frozen=True)
class Image:
    """The newest official image of one release of TF Serving, or the fact that it has none."""

    tag: str | None
    """None if no image is known to exist."""
    cuda: str | None
    """The CUDA of the GPU image. Like the next two, it is empty where there is no image."""
    cudnn: str | None
    compute_capabilities: tuple[str, ...]
    """The GPUs that it holds code for. A newer one compiles TensorFlow's kernels as it first uses them."""
    linked: Mapping[str, str]
    """The versions of the packages whose ops the server links, beside TensorFlow's own."""
    sources: Mapping[str, str]
    """For each of the other fields, where it was read."""

    @property
    def exists(self) -> bool:
        return self.tag is not None

    @property
    def runs_cudnn_attention(self) -> bool:
        """Whether there is a GPU image whose cuDNN is new enough for XLA's attention call."""
        if self.cudnn is None:
            return False
        major, _, _ = self.cudnn.partition(".")
        return int(major) >= _CUDNN_WITH_ATTENTION

    def name(self, *, gpu: bool) -> str:
        """The name under which Docker pulls it. The image must exist."""
        assert self.tag, "only an image that exists has a name"
        suffix = "-gpu" if gpu else ""
        return f"{_REPOSITORY}:{self.tag}{suffix}"


@functools.cache
def all_images() -> Mapping[str, Image]:
    """Each target's image, by the target's name."""
    images = {}
    for name, record in json.loads(Path(__file__).with_name("images.json").read_bytes()).items():
        fields = record | {"compute_capabilities": tuple(record["compute_capabilities"])}
        images[name] = Image(**fields)
    return images
