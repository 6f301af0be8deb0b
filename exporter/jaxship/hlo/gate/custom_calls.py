"""Custom calls: only those measured in the target pass, and those that the user vouches for."""

import re
from collections.abc import Collection, Iterator

from jaxship.core.kinds import KINDS
from jaxship.hlo import stablehlo
from jaxship.hlo.gate.findings import Finding
from jaxship.hlo.passes.sharding import PER_DEVICE_CALLS
from jaxship.hlo.stablehlo import Module
from jaxship_versions import Target

REFUSED = "jaxship.refused"
"""What our lowerings leave in place of something that cannot be exported. Its config is a kind and a subject."""

_JAXLIB_KERNEL = re.compile(r"(lapack|blas|ducc|dynamic_ducc|cpu|cu|hip)(solver|sparse|blas)?_\w+")
_CALLBACK = re.compile(r"xla_(ffi_)?(partitioned_|buffer_)?python_\w*callback\w*")


def findings(module: Module, trusted: Collection[str]) -> Iterator[Finding]:
    for op in module.ops(stablehlo.CUSTOM_CALL):
        name = stablehlo.call_target(op)
        if name == REFUSED:
            kind, _, subject = str(getattr(stablehlo.attributes(op).get("backend_config"), "value", "")).partition(" ")
            yield Finding(op, kind if kind in KINDS else "custom_call", subject, any_branch=True)
        elif name in PER_DEVICE_CALLS or name in trusted:
            continue
        elif _CALLBACK.fullmatch(name):
            yield Finding(op, "callback", f"custom call {name!r}")
        else:

            def runs_on(target: Target, platform: str, name: str = name) -> bool:
                return name in target.custom_calls.get(platform, ())

            kind = "jaxlib_kernel" if _JAXLIB_KERNEL.fullmatch(name) else "custom_call"
            yield Finding(op, kind, f"custom call {name!r}", runs_on, fix=KINDS[kind].fix.replace("NAME", name))
