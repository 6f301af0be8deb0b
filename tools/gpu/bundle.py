"""A folder of models, requests, JAX's answers and their bounds, with a program that runs them elsewhere."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import jaxship
import jaxship_versions
import tools
from jaxship.core import DEFAULT_SIGNATURE, dtypes
from jaxship.core.compare import Tolerances
from jaxship.formats import SavedModel, layout, stored
from jaxship.formats.graph import HOST
from jaxship.runtime import branches
from jaxship_versions import Target
from tools.conformance.case import Arrays

_PROGRAM = Path(__file__).with_name("standalone")
_CARRIED = {
    jaxship: [f"runtime/{name}.py" for name in ("child", "driver", "gpu", "worker")],
    jaxship_versions: ["errors.py"],
    tools: [f"gpu/standalone/{path.name}" for path in _PROGRAM.glob("[!_]*.py")],
}


class Bundle:
    """A bundle that is being written."""

    def __init__(self, folder: Path, target: Target, device: str) -> None:
        self.folder = folder
        self.target = target
        self.device = device
        self._count = 0
        folder.mkdir(parents=True)
        shutil.copy(_PROGRAM / "__main__.py", folder)
        for package, names in _CARRIED.items():
            for name in names:
                copy = folder / package.__name__ / name
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(Path(package.__file__).parent / name, copy)
                for parent in Path(name).parents:
                    (folder / package.__name__ / parent / "__init__.py").touch()

    def path(self, suffix: str = "") -> Path:
        """A path in the bundle that nothing has yet."""
        self._count += 1
        return self.folder / f"{self._count}{suffix}"

    def model(self, saved: SavedModel) -> dict[str, Any]:
        """Describe a model that lies in the bundle. For a GPU, it is changed so that it cannot run on the CPU."""
        if self.device == "gpu":
            with branches.on_the_gpu(saved) as changed:
                shutil.copyfile(changed / layout.GRAPH, saved.folder / layout.GRAPH)
        definition = saved.meta.signature_def[DEFAULT_SIGNATURE]
        feeds, fetches = (
            {name: {"tensor": info.name, "dtype": info.dtype} for name, info in sorted(infos.items())}
            for infos in (definition.inputs, definition.outputs)
        )
        return {
            "path": str(saved.folder.relative_to(self.folder)),
            "feeds": feeds,
            "fetches": fetches,
            "nodes": nodes(saved),
        }

    def request(
        self, inputs: Arrays, answer: Arrays, tight: Tolerances, loose: Tolerances, slack: Arrays, **more: np.ndarray
    ) -> str:
        """NumPy alone has no bfloat16. An input in it is stored as its bits, and an answer as float32."""
        arrays = {f"in/{name}": x.view(np.uint16) if x.dtype == dtypes.BFLOAT16 else x for name, x in inputs.items()}
        for name, x in answer.items():
            wide = x.astype(complex if x.dtype.kind == "c" else float)
            arrays[f"out/{name}"] = x.astype(np.float32) if x.dtype == dtypes.BFLOAT16 else x
            with np.errstate(all="ignore"):
                for kind, bound in (("tight", tight[name]), ("loose", loose[name])):
                    arrays[f"{kind}/{name}"] = bound.around(wide) if dtypes.is_inexact(x.dtype) else np.array(0.5)
            arrays[f"loose/{name}"] = arrays[f"loose/{name}"] + slack.get(name, 0)
        np.savez(path := self.path(".npz"), **arrays, **more)
        return path.name

    def finish(self, parts: Mapping[str, Any], **about: object) -> None:
        plan = {"release": self.target.release, "device": self.device, "about": about, "parts": parts}
        plan["xla_flags"] = self.target.xla_flags_for(gpu=self.device == "gpu")
        (self.folder / "plan.json").write_text(json.dumps(plan, indent=1))


def nodes(saved: SavedModel) -> dict[str, int]:
    """Those of the main graph that a request computes, other than constants, feeds and the reading of weights."""
    idle = ("Const", "Placeholder", "VarHandleOp", "ReadVariableOp")
    running = [
        node for owner, node in stored.reachable(saved, [DEFAULT_SIGNATURE]) if not owner and node.op not in idle
    ]
    return {"nodes": len(running), "nodes_not_pinned_to_the_cpu": sum(node.device != HOST for node in running)}
