"""The pass that finds attention among plain operations, and gives the CUDA branch cuDNN's kernel for it.

`matching` finds it, `axes` and `regrouping` follow its axes through whatever layout the code uses, and `operands`
reads the `steps` that scale and mask the scores. `bias` has the rule for where the kernel gives JAX's answer, and
`fused` computes what was found with the kernel.
"""

import dataclasses

from jax import lax

from jaxship.capture.attention import kernel_p
from jaxship.core import dtypes
from jaxship.core.options import CompileOptions
from jaxship.hlo import cudnn
from jaxship.ir import builder, rewriting
from jaxship.ir.nest import Nest
from jaxship.ir.records import Operation, Program, Region, Value
from jaxship.passes.attention import fused, matching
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
    program = program.map(_of_signature)
    if not is_asked_for(context.options) and any(map(_has_the_kernel, program.regions.values())):
        context.notify(
            "attention is fused on the CUDA branch, which then needs an Ampere GPU or newer, and which only --verify "
            "--device gpu can run; --attention portable keeps plain operations"
        )
    return program


def _of_signature(region: Region) -> Region:
    # A branch for one platform is left as it was written, and so is attention that has its kernel already.
    nest = Nest(region, enters=lambda operation: not operation.params.get("branches_platforms"))
    if not any(map(_is_narrow_product, nest.operations)):
        return region
    return nest.rebuilt(_of_region)


def _is_narrow_product(operation: Operation) -> bool:
    return operation.primitive is lax.dot_general_p and operation.inputs[0].aval.dtype in dtypes.HALF_FLOATS


def _of_region(region: Region) -> Region:
    expanded = builder.expanded(region)
    matcher = matching.Matcher(expanded)
    replacements: dict[Value, Region] = {}
    for operation in filter(_is_narrow_product, expanded.operations):
        found = matcher.attention_from(operation)
        if found is not None and replacements.keys().isdisjoint([found.result, *operation.outputs]):
            replacements[found.result] = fused.on_cuda(found)
    if not replacements:
        return region
    operations = []
    for operation in expanded.operations:
        is_replaced = operation.outputs and operation.outputs[0] in replacements
        operations += replacements[operation.outputs[0]].operations if is_replaced else [operation]
    renamed = {result: replacement.outputs[0] for result, replacement in replacements.items()}
    return dataclasses.replace(expanded, operations=operations).substituted(renamed).pruned()


def _has_the_kernel(region: Region) -> bool:
    return any(operation.primitive is kernel_p for operation in rewriting.walk(region))


PASS = Pass(name="find_attention", applies=fuses, run=find_attention)
