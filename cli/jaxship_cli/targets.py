"""jaxship targets"""

import click

from jaxship_cli import options, output
from jaxship_versions.targets import DEFAULT_TARGET, all_targets


@click.command("targets", short_help="List the TensorFlow releases that can be named.")
@options.json_flag
def command(as_json: bool) -> None:
    """List the targets, as measured in each real release, and their official images.

    What a target lacks is rewritten at export. With --json, each fact of an image comes with its source.
    """
    if as_json:
        output.print_json([target.to_json() | {"default": target.name == DEFAULT_TARGET} for target in all_targets()])
        return
    rows = []
    for target in all_targets():
        versions = f"{target.serialization_versions[0]} to {target.highest_version}"
        gpu = "yes" if target.serving_gpu else "no"
        remark = "default" if target.name == DEFAULT_TARGET else ""
        rows.append([target.name, target.release, versions, target.bytecode_version, gpu, remark])
    output.print_table(["target", "measured on", "serialization versions", "stablehlo", "gpu serving", ""], rows)
    output.say("")
    _print_images()


def _print_images() -> None:
    rows = []
    for target in all_targets():
        image = target.image
        if not image.exists:
            rows.append([target.name, "none known", "", "", "", ""])
            continue
        linked = ", ".join(f"{package} {version}" for package, version in image.linked.items())
        capabilities = " ".join(image.compute_capabilities)
        rows.append([target.name, image.name(gpu=False), str(image.cuda), str(image.cudnn), capabilities, linked])
    output.print_table(["target", "official image", "cuda", "cudnn", "compute capabilities", "linked ops"], rows)
