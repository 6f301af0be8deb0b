"""Whether an export's attention becomes cuDNN's call."""

from jaxship.core import Notify
from jaxship.core.options import CompileOptions
from jaxship.hlo import cudnn
from jaxship.passes import attention
from jaxship_versions import Capability, oldest_target


def fuses_attention(options: CompileOptions, notify: Notify) -> bool:
    """Whether attention becomes cuDNN's call. A user who has asked for that is told what came of it."""
    target = options.settings.target
    stamp = options.settings.stamp
    if not attention.is_asked_for(options):
        return attention.fuses(options)
    if "cuda" not in stamp.platforms:
        notify("attention is not fused, because the model is not for CUDA")
        return False
    if not cudnn.available(target):
        oldest = oldest_target(cudnn.available)
        advice = f"; {oldest.name} has it" if oldest else ""
        notify(f"attention is not fused, because {target.name} lacks cuDNN's call{advice}")
        return False
    evidence = target.evidence(Capability.CUDNN_ATTENTION, "cuda")
    notify(
        f"fused attention needs an Ampere GPU or newer, and only --verify --device gpu can run it; that {target.name} "
        f"has cuDNN's call is {evidence}"
    )
    return True
