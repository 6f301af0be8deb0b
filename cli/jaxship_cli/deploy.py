"""jaxship deploy"""

from typing import Any

import click

import jaxship
from jaxship_cli import options, output, recipes

_PLACES = {"compose": "on this machine", "kubernetes": "on a cluster", "kserve": "or, on one with KServe"}


@click.command("deploy", short_help="Write the files to serve models with Docker or Kubernetes.")
@click.argument("bases", nargs=-1, required=True, type=recipes.BASE, metavar="BASE...")
@options.output("folder", "DIR", "Where to write the files.")
@options.target("The TF Serving release.  [default: the newest that a model was exported for]")
@click.option("--gpu/--cpu", default=None, help="[default: a GPU, if the release and every model can use one]")
@click.option("--keep", default=1, metavar="N", show_default=True, help="Serve this many of the newest versions.")
@options.pairs("--label", "labels", "[MODEL:]LABEL=VERSION", int, "Name a version, such as stable=3; repeatable.")
@click.option("--image", metavar="NAME", help="The name under which you will push the built image.")
@click.option("--min-replicas", default=1, metavar="N", show_default=True)
@click.option("--max-replicas", type=int, metavar="N", help="For CPU pods; GPU pods are not scaled.  [default: 4]")
@options.json_flag
@click.option("--cache-claim", metavar="NAME", help="A PersistentVolumeClaim that all pods can write, for XLA's cache.")
@click.option("--server-flag", "server_flags", multiple=True, metavar="FLAG", help="A flag for the server; repeatable.")
def command(as_json: bool, **keywords: Any) -> None:
    """Write a Dockerfile, and files for Compose, Kubernetes and KServe, that serve each BASE under its name."""
    deployment = jaxship.deploy(**keywords)
    if as_json:
        output.print_json(deployment.to_json())
        return
    output.say(
        f"wrote {', '.join(file.name for file in deployment.files)} in {keywords['folder']}, for "
        f"{deployment.serving_image}"
    )
    needs = f"a server needs about {deployment.memory_mib} MiB of memory"
    if deployment.gpu_memory_mib:
        needs += f", and {deployment.gpu_memory_mib} MiB on its GPU"
    output.say(f"{needs}\n")
    for name, place in _PLACES.items():
        output.say(f"{place}:\n  {deployment.commands[name]}")
    if not keywords["image"]:
        output.say("a cluster that does not see this machine's images needs: jaxship deploy ... --image REGISTRY/NAME")
