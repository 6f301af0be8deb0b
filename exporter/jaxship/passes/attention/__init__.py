"""The pass that finds attention among plain operations, and gives the CUDA branch cuDNN's kernel for it.

`search` goes through the program. `matching` finds attention there, along a `trail` through the `scores` and their
`softmax`. `axes` and `regrouping` follow its axes through whatever layout the code uses, and `operands` and `numbers`
read the `steps` that scale and mask the scores. `bias` has the rule for where the kernel gives JAX's answer, and
`fused` computes what was found with the kernel.
"""

from jaxship.capture.attention import kernel_p
from jaxship.core import dtypes
from jaxship.core.options import CompileOptions
from jaxship.hlo import cudnn
from jaxship.ir import rewriting
from jaxship.ir.records import Program, Region
from jaxship.passes.attention.search import Search
from jaxship.passes.base import Context, Pass
from jaxship_versions import PLATFORM_CHECK


def is_asked_for(options: CompileOptions) -> bool:
    """Whether the user wants the kernel. To disable the check for its call is to ask for it, too."""
    trusted = options.settings.stamp.trusted_custom_calls
    return options.attention == "fused" or bool(trusted & {cudnn.PLAIN_CALL, cudnn.BIASED_CALL})


def fuses(options: CompileOptions) -> bool:
    """Whether attention becomes the kernel. Unasked, it does only if the model will meet a cuDNN that has it."""
    target = options.settings.target
    stamp = options.settings.stamp
    if "cuda" not in stamp.platforms or not cudnn.available(target):
        return False
    if is_asked_for(options):
        return True
    may_run_anywhere = options.self_contained or stamp.disables(PLATFORM_CHECK)
    return options.attention == "auto" and target.image.runs_cudnn_attention and not may_run_anywhere


def find_attention(program: Program, context: Context) -> Program:
    """Find 16-bit attention among plain operations, and give the CUDA branch cuDNN's kernel for it."""
    search = Search()
    program = program.map(lambda region: search.of_region(region, {}) if _has_16_bits(region) else region)
    for location in dict.fromkeys(mark.location for mark in search.left_plain):
        where = f" at {location}" if location else ""
        context.notify(
            f"the cuDNN attention{where} became plain operations; the kernel needs more than one key and a scale above "
            "zero, and gives no derivative"
        )
    if not is_asked_for(context.options) and any(map(_has_the_kernel, program.regions.values())):
        context.notify(
            "attention is fused on the CUDA branch, which then needs an Ampere GPU or newer, and which only --verify "
            "--device gpu can run; --attention portable keeps plain operations"
        )
    return program


def _has_16_bits(region: Region) -> bool:
    for operation in rewriting.walk(region):
        if any(getattr(value.aval, "dtype", None) in dtypes.HALF_FLOATS for value in operation.inputs):
            return True
    return False


def _has_the_kernel(region: Region) -> bool:
    return any(operation.primitive is kernel_p for operation in rewriting.walk(region))


PASS = Pass(name="find_attention", applies=fuses, run=find_attention)
