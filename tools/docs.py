"""The docs' generated tables. Run `python -m tools.docs` after changing the registry, a pass or an option."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxship import passes
from jaxship.core.kinds import KINDS
from jaxship_versions import serialization
from jaxship_versions.targets import OF_THE_BACKEND, Capability, Target, all_targets
from tools import reference

CAPABILITIES = {
    Capability.COMPOSITE: "`stablehlo.composite`, in which JAX wraps `erf`, `top_k` and others",
    Capability.DYNAMIC_COMPOSITE: "Those of JAX's composites that it knows by name, under symbolic shapes",
    Capability.DYNAMIC_MHLO_CALLS: "Older JAX's `mhlo.*` custom calls, under symbolic shapes",
    Capability.TAN: "`stablehlo.tan`",
    Capability.BATCHING_DIMENSIONS: "Gathers and scatters with batching dimensions, as `vmap` makes them",
    Capability.RESULT_ACCURACY: "The `accuracy=` of `exp`, `log` and their kin",
    Capability.DOT_ALGORITHM: "Products with an explicit algorithm, such as `BF16_BF16_F32`",
    Capability.DYNAMIC_OPTIMIZATION_BARRIER: "`jax.checkpoint`'s barriers, under symbolic shapes",
    Capability.WIDE_PLATFORM_INDEX: "A 64-bit platform index, as JAX passes it under x64",
    Capability.NO_ARGUMENTS: "A module for several platforms that takes no argument",
    Capability.WIDENED_RESULTS: "A bfloat16 value returned beside its float32 copy, from loops and branches too",
    Capability.FLOAT8_ROUNDING: "8-bit floats, rounding each result to its type",
    Capability.NAN_EXTREMES: "Maxima and minima that keep NaN",
    Capability.INTEGER_CONVOLUTION: "Convolutions of integers",
    Capability.NARROW_INTEGER_PRODUCT: "Products of integers of under 32 bits, or of mixed types",
    Capability.CUDNN_ATTENTION: "cuDNN's attention call",
    Capability.TRITON_KERNEL: "A Pallas kernel that today's JAX compiles for Triton",
    Capability.SHARDY: "Shardy's sharding annotations",
    Capability.LOCATION_RANGES: "Source locations that give their end too",
}
DOCS = Path(__file__).parent.parent / "docs"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def filled(page: str, name: str, text: str) -> str:
    """The page, with `text` between the markers of section `name`."""
    pattern = rf"(<!-- generated: {name} -->\n).*?(<!-- end -->)"
    content, count = re.subn(pattern, lambda m: f"{m[1]}{text}\n{m[2]}", (DOCS / page).read_text(), flags=re.DOTALL)
    if count != 1:
        raise ValueError(f"{page} has no generated section {name!r}")
    return content


def fill(page: str, name: str, text: str) -> None:
    (DOCS / page).write_text(filled(page, name, text))


def _on_cuda(target: Target, capability: Capability) -> str:
    evidence = target.evidence(capability, "cuda").removesuffix(" on cuda")
    return f"{'yes' if target.can(capability, 'cuda') else 'no'}, {evidence}"


def _images() -> str:
    rows = []
    for target in all_targets():
        image = target.image
        if not image.exists:
            rows.append([target.name, "none known", "", "", "", ""])
            continue
        capabilities = ", ".join(image.compute_capabilities)
        rows.append([target.name, image.tag, image.cuda, image.cudnn, capabilities, image.linked["tensorflow-text"]])
    return table(["Target", "Image", "CUDA", "cuDNN", "Compute capabilities", "TF Text"], rows)


def _xla_flags() -> str:
    rows = []
    for target in all_targets():
        on_any_device = " ".join(f"`{flag}`" for flag in target.xla_flags["cpu"])
        on_a_gpu = " ".join(f"`{flag}`" for flag in target.xla_flags["cuda"])
        rows.append([target.name, on_any_device, target.mappings_per_shape, on_a_gpu])
    return table(["Target", "On any device", "Mappings for each shape", "On a GPU too"], rows)


def sections() -> list[tuple[str, str, str]]:
    targets = [
        [
            t.name,
            t.release,
            t.highest_version,
            t.bytecode_version,
            "yes" if t.serving_gpu else "no",
            "yes" if t.safe_batching else "no",
            ", ".join(t.defects) or "nothing",
        ]
        for t in all_targets()
    ]
    on_cuda = [
        [t.name, *(_on_cuda(t, capability) for capability in OF_THE_BACKEND)] for t in all_targets() if t.serving_gpu
    ]
    described_passes = [[f"`{name}`", description] for name, description in passes.descriptions().items()]
    return [
        ("cli.md", "commands", reference.command_line()),
        ("api.md", "api", reference.python_api()),
        ("rewrites.md", "passes", table(["Pass", "What it does"], described_passes)),
        ("targets.md", "cuda", table(["On CUDA", *(f"`{c}`" for c in OF_THE_BACKEND)], on_cuda)),
        (
            "targets.md",
            "targets",
            table(
                ["Target", "Measured on", "Highest version", "StableHLO", "GPU serving", "Batching", "Lacks"], targets
            ),
        ),
        (
            "targets.md",
            "capabilities",
            table(["Capability", "The release can run"], [[f"`{c}`", CAPABILITIES[c]] for c in Capability]),
        ),
        ("targets.md", "images", _images()),
        ("targets.md", "flags", _xla_flags()),
        ("targets.md", "versions", table(["Version", "Adds"], [[v.number, v.summary] for v in serialization.VERSIONS])),
        (
            "rewrites.md",
            "refusals",
            table(["Kind", "What was found...", "Fix"], [[f"`{k}`", kind.why, kind.fix] for k, kind in KINDS.items()]),
        ),
    ]


if __name__ == "__main__":
    for section in sections():
        fill(*section)
