"""Which XLA flags a release gets. Each is tried in its real library, since one that it does not know stops it."""

import statistics
import tempfile
from pathlib import Path

import jax
import numpy as np
import psutil

from jaxship.core.names import DEFAULT_SIGNATURE
from jaxship.formats import SavedModel
from jaxship.runtime.process import Runtime, RuntimeFailure
from tools.probe.measure import failure, write
from tools.probe.programs import Program

_ANY_RELEASE_READS = 8
"""A serialization version."""
_WIDTHS = (16, 24, 32, 40)
"""Of an encoder's layers. They differ, so that no two layers share a kernel."""
_SIZES = range(3, 7)
_WORTHWHILE_SHARE = 0.5
"""A flag slows compilation, so it is taken only if it cuts the mappings to this share."""
_HARMED = ("2.21.0",)
"""The flags help the small encoder here too, but MiniLM then takes 144 mappings for 75, and half as long again."""

# Linux allows a process 65,530 memory mappings, and a compiled shape never gives its own back.
_MAPPINGS_OF_AN_OBJECT_FILE = 3
_ONE_OBJECT_FILE = (
    "--xla_cpu_parallel_codegen_split_count=1",
    # These emitters write an object file for each kernel, whatever the first flag says.
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
)
# A command of a kind that is not switched on ends a CUDA graph. XLA drops the kinds that its CUDA cannot record.
_COMMAND_KINDS = ("CUBLASLT", "CONDITIONALS", "CONDITIONAL", "WHILE", "CONVOLUTION")
_SHORT_GRAPHS = "--xla_gpu_graph_min_graph_size=2"


def for_the_cpu(release: str, bytecode_version: str) -> tuple[tuple[str, ...], int]:
    """The flags under which a shape takes few mappings, if there are any, and how many it then takes."""
    chosen: tuple[str, ...] = ()
    fewest = mappings_per_shape(Runtime(release, xla_flags=()), bytecode_version)
    for count in range(1, len(_ONE_OBJECT_FILE) + 1):
        if fewest <= _MAPPINGS_OF_AN_OBJECT_FILE or release in _HARMED:
            break
        flags = _ONE_OBJECT_FILE[:count]
        mappings = mappings_per_shape(Runtime(release, xla_flags=flags), bytecode_version)
        if mappings <= _WORTHWHILE_SHARE * fewest:
            chosen = flags
            fewest = mappings
    return chosen, fewest


def for_cuda(release: str, bytecode_version: str) -> tuple[str, ...]:
    """The flags that keep a whole program in CUDA graphs. A build for the CPU parses them as one for the GPU does."""

    def accepts(flag: str) -> bool:
        with Runtime(release, xla_flags=(flag,)).start() as runtime:
            return not failure(Program(lambda x: x + 1, ("f32[2]",)), runtime, bytecode_version, _ANY_RELEASE_READS)

    if accepts(_record_too("NO_SUCH_KIND")):
        raise RuntimeFailure(f"{release} accepts any kind of command, so its own kinds cannot be told")
    known_kinds = [kind for kind in _COMMAND_KINDS if accepts(_record_too(kind))]
    return tuple(filter(accepts, (_record_too(*known_kinds), _SHORT_GRAPHS)))


def mappings_per_shape(runtime: Runtime, bytecode_version: str) -> int:
    """How many memory mappings the process gains with each new shape of a small encoder."""
    counts = []
    with tempfile.TemporaryDirectory() as folder, runtime.start() as process:
        write(Program(_encoder, ("f32[b,8]",)), Path(folder), bytecode_version, _ANY_RELEASE_READS)
        signature = SavedModel(folder).meta.signature_def[DEFAULT_SIGNATURE]
        (name,) = signature.inputs
        session = process.load(Path(folder))
        for size in _SIZES:
            session.call(signature, {name: np.ones((size, 8), np.float32)})
            counts.append(len(psutil.Process(process.child.process.pid).memory_maps(grouped=False)))
    return int(statistics.median_low(np.diff(counts)))


def _encoder(x: jax.Array) -> jax.Array:
    """Layers of attention, whose products, transposes and fusions a release may each compile in its own way."""
    for width in _WIDTHS:
        weights = np.linspace(-1, 1, x.shape[1] * width, dtype=np.float32).reshape(-1, width)
        heads = jax.nn.gelu(x @ weights).reshape(-1, 4, width // 4)
        attended = jax.nn.dot_product_attention(heads, heads, heads)
        x = jax.nn.standardize(attended.reshape(-1, width))
    return x


def _record_too(*kinds: str) -> str:
    """The flag that adds kinds of commands to those that the release records by default."""
    return "--xla_gpu_enable_command_buffer=" + ",".join(f"+{kind}" for kind in kinds)
