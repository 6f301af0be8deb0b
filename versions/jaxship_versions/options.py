"""Every option of `export` and `retarget`, each declared once.

A field here becomes a keyword of the Python function, a line of its docstring, a flag of the command, and an attribute
of the record that the pipeline reads. To give a pass a flag, add a field to `PassOptions`:

    unroll: Annotated[bool, About("Unroll short loops.")] = False

That makes `--unroll`, `export(unroll=True)` and `CompileOptions.unroll`. A `bool` that is on by default also gets
`--no-NAME`, and a `Literal` takes only its own values. `About` lists what else can be said.

The declarations are in this package, and import only the standard library, so that `--help` does not wait for NumPy.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from jaxship_versions import values
from jaxship_versions.declarations import About, Options
from jaxship_versions.stamp import CUSTOM_CALL_CHECK, PLATFORM_CHECK, PLATFORMS, SHAPE_CHECK
from jaxship_versions.targets import DEFAULT_TARGET, target_names

PathLike: TypeAlias = str | os.PathLike[str]
Format: TypeAlias = Literal["savedmodel", "jax-export", "stablehlo"]


@dataclass(frozen=True, kw_only=True)
class PassOptions(Options):
    """The options that capture, the passes and lowering read, as attributes of `CompileOptions`."""

    half_io: Annotated[bool, About("Keep 16-bit floats in the signature; REST cannot carry them.")] = False
    fold: Annotated[bool, About("Do the work that depends on weights alone at export.")] = True
    precision: Annotated[
        Literal["default", "highest", "bfloat16"],
        About("The precision of float32 products and convolutions. highest turns a GPU's TF32 off."),
    ] = "default"
    attention: Annotated[
        Literal["auto", "portable", "fused"],
        About(
            "Whether 16-bit attention becomes cuDNN's kernel on the CUDA branch: where the target's official image can "
            "run it, never, or wherever the release has it."
        ),
    ] = "auto"
    fresh_key: Annotated[
        str | None,
        About(
            "Draw this input, a key, anew for each request. The signature 'seeded' still takes it.",
            metavar="INPUT",
            savedmodel_only=True,
        ),
    ] = None
    dump: Annotated[
        PathLike | None,
        About(
            "Write the program as text into this folder, after each pass and stage.",
            metavar="DIR",
            is_path=True,
            parse=values.folder,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class TargetOptions(Options):
    """Which TensorFlow a module is written for."""

    target: Annotated[
        str | None,
        About(
            "The TensorFlow release that will run the model, such as tf-2.17, or max.",
            default_text=DEFAULT_TARGET,
            metavar="TARGET",
            completions=target_names,
        ),
    ] = None
    serialization_version: Annotated[
        int | str | None,
        About("Pin the XlaCallModule version.", default_text="the target's highest", metavar="N|max"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class SettingOptions(TargetOptions):
    """The settings. One that is left out comes from the environment, then `[tool.jaxship]`, then its default."""

    platforms: Annotated[
        str | Sequence[str] | None,
        About(
            "What the model may run on: cuda, cpu, rocm or tpu.",
            default_text="cuda and cpu",
            flag="--platform",
            metavar="NAME",
            repeatable=True,
            completions=lambda: PLATFORMS,
        ),
    ] = None
    disabled_checks: Annotated[
        str | Sequence[str] | None,
        About(
            "A check to turn off: platform, shape_assertions, custom_call:NAME, or none.",
            flag="--disable-check",
            metavar="CHECK",
            repeatable=True,
            completions=lambda: (PLATFORM_CHECK, SHAPE_CHECK, CUSTOM_CALL_CHECK),
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ArtifactOptions(Options):
    """What is written: the format, the types of the numbers, and how requests are padded and merged."""

    format: Annotated[Format, About("The last two formats write one file, with the weights inside.")] = "savedmodel"
    x64: Annotated[bool, About("Compute in 64 bits.")] = False
    weights_dtype: Annotated[
        str | None,
        About("Store floating weights as bfloat16, float16 or int8.", metavar="DTYPE", savedmodel_only=True),
    ] = None
    host_weights: Annotated[
        str | Sequence[str],
        About(
            "Keep the tables of these names in host memory, and send the device only the rows that are looked up.",
            metavar="PATTERN",
            repeatable=True,
            parse=values.names,
            savedmodel_only=True,
        ),
    ] = ()
    buckets: Annotated[
        Mapping[str, Iterable[int]] | bool | None,
        About(
            "Pad a symbolic dimension up to one of these sizes, each compiled at load.",
            python_help="False means the same as `no_buckets`.",
            default_text="chosen from its bounds and the examples",
            flag="--bucket",
            metavar="DIM=N,N,...",
            pair_value=values.whole_numbers,
            savedmodel_only=True,
        ),
    ] = None
    no_buckets: Annotated[bool, About("Pad nothing, so that each new shape compiles when it first arrives.")] = False
    pad_values: Annotated[
        Mapping[str, Any] | None,
        About(
            "Pad an input with this instead of zero. It changes no answer.",
            flag="--pad-value",
            metavar="NAME=VALUE",
            pair_value=values.json_value,
            savedmodel_only=True,
        ),
    ] = None
    batching: Annotated[
        bool,
        About("Merge requests in the graph, where the first dimension has buckets and rows are independent."),
    ] = True


@dataclass(frozen=True, kw_only=True)
class TextOptions(Options):
    """What the signatures do with strings."""

    tokenizer: Annotated[
        PathLike | None,
        About(
            "Take text, through a tokenizer.json, a SentencePiece .model, a vocab.txt, or their folder.",
            metavar="FILE",
            is_path=True,
            savedmodel_only=True,
        ),
    ] = None
    pairs: Annotated[bool, About("Take text_pair too, as a reranker does.")] = False
    prefix: Annotated[
        str | Mapping[str, str] | Sequence[str] | None,
        About(
            "Put this before each text, as E5 expects 'query: '.",
            python_help="Give one text, or one for each signature.",
            metavar="[SIGNATURE=]TEXT",
            repeatable=True,
            savedmodel_only=True,
        ),
    ] = None
    decode: Annotated[
        str | Sequence[str],
        About("Return this output of ids as text.", metavar="OUTPUT", repeatable=True, parse=values.names),
    ] = ()
    end_token: Annotated[
        str | None,
        About("Cut decoded text at this token.", default_text="the tokenizer's own", metavar="TOKEN"),
    ] = None
    labels: Annotated[
        Mapping[str, Any] | None,
        About(
            "Return an output of indices as labels: a list, or a file such as a config.json.",
            metavar="OUTPUT=A,B,...|FILE",
            pair_value=str,
            savedmodel_only=True,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class FeatureOptions(Options):
    """How a ranker takes its features."""

    vocabulary: Annotated[
        Mapping[str, PathLike] | None,
        About(
            "Take an integer input as strings. Line n of the file is id n, from 1, and any other string is 0.",
            metavar="INPUT=FILE",
            pair_value=str,
            savedmodel_only=True,
        ),
    ] = None
    unknown_buckets: Annotated[
        int | None,
        About(
            "Hash the strings that a vocabulary lacks into the first N ids, which its lines then follow.",
            default_text="1",
            metavar="N",
            parse=values.bucket_count,
            savedmodel_only=True,
        ),
    ] = None
    tf_example: Annotated[
        bool,
        About(
            "Add the signature 'examples', which takes serialized tf.Examples, and 'regress' or 'classify' where the "
            "outputs fit.",
            savedmodel_only=True,
        ),
    ] = False
    pass_through: Annotated[
        Mapping[str, str] | None,
        About(
            "An input that is returned as it is, under the same name, such as 'key=string[b]'.",
            metavar="NAME=DTYPE[DIMS]",
            pair_value=str,
            savedmodel_only=True,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ExampleOptions(Options):
    """The user's own requests."""

    examples: Annotated[
        Sequence[Any],
        About(
            "A realistic request (.npy, .npz or .json) to check the export on. It is not stored.",
            python_help="Give a list of files, or of mappings of arrays.",
            flag="--example",
            metavar="FILE",
            is_path=True,
            repeatable=True,
            parse=values.requests,
            savedmodel_only=True,
        ),
    ] = ()
    store_examples: Annotated[
        bool,
        About("Keep the examples in the artifact, as warmup requests and probes.", savedmodel_only=True),
    ] = False


@dataclass(frozen=True, kw_only=True)
class CheckOptions(Options):
    """What the checks on a compiled model let through."""

    allow_non_finite: Annotated[bool, About("Accept NaN in a weight, and answers that are not finite.")] = False


@dataclass(frozen=True, kw_only=True)
class ReleaseOptions(Options):
    """How a version is verified and numbered."""

    model_version: Annotated[
        int | None,
        About("Publish under this number instead of the next one.", metavar="N", savedmodel_only=True),
    ] = None
    verify: Annotated[
        bool,
        About("Run it in the target's real TensorFlow and compare with JAX before publishing.", savedmodel_only=True),
    ] = False
    tensorflow: Annotated[
        PathLike | None,
        About(
            "Run in this installed TensorFlow (a virtual environment or package folder) instead of fetching one.",
            metavar="PATH",
            is_path=True,
        ),
    ] = None
    device: Annotated[Literal["cpu", "gpu"], About("Where TensorFlow runs. A GPU that is not there is an error.")] = (
        "cpu"
    )
    tolerance: Annotated[
        float | None,
        About("The relative error to accept, instead of the dtype's own.", metavar="R", parse=values.relative_error),
    ] = None


@dataclass(frozen=True, kw_only=True)
class PublishCheckOptions(Options):
    """What holds a version back, when it is compared with the newest one."""

    fail_on_breaking: Annotated[
        bool,
        About("Publish nothing if the newest version's clients would break.", savedmodel_only=True),
    ] = False
    max_drift: Annotated[
        float | str | Mapping[str, float] | Sequence[float | str] | None,
        About(
            "Publish nothing if an output is further than this from the newest version's: for floats the largest "
            "change, and for the rest the share that changed.",
            python_help="Give a number, or one for each output.",
            metavar="[OUTPUT=]R",
            repeatable=True,
            savedmodel_only=True,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ExportOptions(
    SettingOptions,
    ArtifactOptions,
    PassOptions,
    TextOptions,
    FeatureOptions,
    ExampleOptions,
    CheckOptions,
    ReleaseOptions,
    PublishCheckOptions,
):
    """The keywords of `jaxship.export`."""


@dataclass(frozen=True, kw_only=True)
class RetargetOptions(SettingOptions, ReleaseOptions):
    """The keywords of `jaxship.retarget`."""

    reworded: ClassVar[Mapping[str, str]] = {
        "platforms": "A platform to add to the model's own.",
        "verify": "Run it in the target's real TensorFlow and compare with the original before publishing.",
    }


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """The flags of `jaxship export` that describe the model. In Python, they are arguments of `jaxship.Model`."""

    params: Annotated[
        PathLike | None,
        About(
            "Weights: safetensors (or a shard index), npz, Flax msgpack, or an Orbax folder.",
            metavar="FILE",
            is_path=True,
        ),
    ] = None
    inputs: Annotated[
        Mapping[str, str] | None,
        About(
            "One for each argument, in order, such as 'ids=i32[b,s]'.",
            flag="--input",
            metavar="NAME=DTYPE[DIMS]",
            pair_value=str,
        ),
    ] = None
    constraints: Annotated[
        Sequence[str],
        About("A fact about dimensions, such as 's <= 512'.", flag="--constraint", metavar="EXPR", repeatable=True),
    ] = ()
    defaults: Annotated[
        Mapping[str, Any] | None,
        About(
            "A value for an input that requests may leave out.",
            flag="--default",
            metavar="NAME=JSON",
            pair_value=values.json_value,
        ),
    ] = None
    aliases: Annotated[
        Mapping[str, str] | None,
        About("Another name for a signature.", flag="--alias", metavar="ALIAS=SIGNATURE", pair_value=str),
    ] = None
