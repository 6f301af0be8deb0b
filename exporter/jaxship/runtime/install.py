"""Finding a target's TensorFlow: one that the user points to, or the release's own wheel, fetched once."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

from jaxship.core import JaxshipError, PathLike, UsageError, existing, progress
from jaxship.formats.storage.staging import locked, reveal, staging
from jaxship_versions import settings

# Every release in the table has a wheel for this Python. Its C++ libraries load into any other.
WHEEL_PYTHON = "3.11"
_FETCH_SECONDS = 3600
_LIBRARIES = (
    ("libtensorflow_framework.so.2", "libtensorflow_cc.so.2"),
    ("libtensorflow_framework.2.dylib", "libtensorflow_cc.2.dylib"),
)


def libraries(release: str, installed: PathLike | None = None) -> list[Path]:
    """The shared libraries to load, in order."""
    if installed := installed or settings.installed_tensorflow():
        found = _find_libraries(existing(installed, "TensorFlow"))
        if not found:
            raise UsageError(
                f"found no libtensorflow_cc under {installed}",
                fix="point to a virtual environment, its python, its site-packages, or the tensorflow package",
            )
        return found
    folder = cache_folder() / f"tensorflow-{release}-{sys.platform}-{platform.machine()}"
    return _find_libraries(folder) or _fetch(release, folder)


def cache_folder() -> Path:
    return Path(settings.cache_folder() or platformdirs.user_cache_dir("jaxship")).expanduser().absolute()


def _find_libraries(path: Path) -> list[Path]:
    root = path.absolute().parent.parent if path.is_file() else path.absolute()
    for folder in (root, root / "tensorflow", *sorted(root.glob("lib/python*/site-packages/tensorflow"))):
        for names in _LIBRARIES:
            if all((folder / name).is_file() for name in names):
                return [folder / name for name in names]
    return []


def _fetch(release: str, folder: Path) -> list[Path]:
    from uv import find_uv_bin

    package = "tensorflow-cpu" if platform.machine() in ("x86_64", "AMD64") else "tensorflow"
    command = [find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", f"{package}=={release}"]
    command += ["--python", sys.executable, "--python-version", WHEEL_PYTHON, "--target"]
    cache, waiting = folder.parent, progress.step(f"fetching TensorFlow {release} (about 250 MB, once)")
    try:
        with waiting, staging(cache) as staged, locked(cache):
            if not _find_libraries(folder):
                # Outside the user's project, whose uv constraints are about their code, not this runtime.
                subprocess.run([*command, staged], check=True, capture_output=True, cwd=cache, timeout=_FETCH_SECONDS)
                shutil.rmtree(folder, ignore_errors=True)
                reveal(staged, folder)
    except (OSError, subprocess.SubprocessError) as error:
        reason = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip() or str(error)
        raise JaxshipError(
            f"cannot fetch {package} {release}: {reason}",
            fix="point to an installed one with --tensorflow, or set UV_DEFAULT_INDEX to your package mirror",
        ) from None
    if not (found := _find_libraries(folder)):
        raise JaxshipError(f"the {package} {release} wheel for this machine has no C++ libraries; use --tensorflow")
    return found
