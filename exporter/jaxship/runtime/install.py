"""Finding a target's TensorFlow: one that the user points to, or the release's own wheel, fetched once."""

import contextlib
import importlib.metadata
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from jaxship.core import JaxshipError, PathLike, UsageError, existing, progress
from jaxship.formats.storage.staging import locked, reveal, staging
from jaxship.runtime.gpu import Gpu
from jaxship_versions import settings

# Every release in the table has a wheel for this Python. Its C++ libraries load into any other.
WHEEL_PYTHON = "3.11"
_FETCH_SECONDS = 3600
_CUDA = 12
_LIBRARIES = (
    ("libtensorflow_framework.so.2", "libtensorflow_cc.so.2"),
    ("libtensorflow_framework.2.dylib", "libtensorflow_cc.2.dylib"),
)


def libraries(release: str, installed: PathLike | None = None, on: Gpu | None = None) -> list[Path]:
    """The shared libraries to load, in order: those of the `installed` TensorFlow, or else of the release's wheel.

    For running `on` a GPU, the wheel comes with NVIDIA's libraries.
    """
    installed = installed or settings.installed_tensorflow()
    if installed:
        found = _find_libraries(existing(installed, "TensorFlow"))
        if not found:
            raise UsageError(
                f"found no libtensorflow_cc under {installed}",
                fix="point to a virtual environment, its python, its site-packages, or the tensorflow package",
            )
        return found
    if on and on.cuda < _CUDA:
        raise JaxshipError(
            f"NVIDIA's driver is for CUDA {on.cuda}, and TensorFlow's wheels need CUDA {_CUDA}",
            fix="upgrade the driver, or point to a TensorFlow that works here with --tensorflow",
        )
    build = f"{release}-gpu" if on else release
    folder = cache_folder() / f"tensorflow-{build}-{sys.platform}-{platform.machine()}"
    return _find_libraries(folder) or _fetch(release, folder, bool(on))


def wheel(package: str, version: str) -> Path:
    """The folder that holds another package's wheel, which is fetched if it is not here yet."""
    folder = cache_folder() / f"{package}-{version}-{sys.platform}-{platform.machine()}"
    if folder.is_dir():
        return folder
    fix = "set UV_DEFAULT_INDEX to your package mirror, or point with --tensorflow to an environment that has it"
    with _fetching(f"{package} {version}", f"fetching {package} {version} (once)", fix) as staged:
        if not folder.is_dir():  # Another process may have fetched it while we waited.
            _install([f"{package}=={version}"], staged)
            reveal(staged, folder)
    return folder


def cache_folder() -> Path:
    """Where fetched releases are kept."""
    return Path(settings.cache_folder() or platformdirs.user_cache_dir("jaxship")).expanduser().absolute()


def _find_libraries(path: Path) -> list[Path]:
    """The libraries under a virtual environment, its python, its site-packages or the package. Empty if not there."""
    root = path.absolute()
    if path.is_file():  # It is bin/python.
        root = root.parent.parent
    for folder in (root, root / "tensorflow", *sorted(root.glob("lib/python*/site-packages/tensorflow"))):
        for names in _LIBRARIES:
            if all((folder / name).is_file() for name in names):
                return [folder / name for name in names]
    return []


def _nvidia_requirements(folder: Path) -> list[str]:
    """The libraries that the wheel in `folder` asks for under its extra `and-cuda`, and none of its Python packages."""
    (wheel,) = importlib.metadata.distributions(path=[str(folder)])
    return [line.partition(";")[0] for line in wheel.requires or () if line.startswith("nvidia-")]


def _keep_only_libraries(package: Path) -> None:
    """A third of a wheel is headers and Python. One header stays, which lists the settings of cuDNN's call."""
    for path in package.glob("*/**/*"):
        if path.is_file() and path.name != "backend_configs.pb.h":
            path.unlink()


def _install(requirements: list[str], staged: Path) -> None:
    """Unpack some wheels into the folder `staged`, without their dependencies."""
    from uv import find_uv_bin

    command = [find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", *requirements]
    command += ["--python", sys.executable, "--python-version", WHEEL_PYTHON, "--target", str(staged)]
    command += ["--no-cache"]  # Our cache holds the one copy that is needed.
    # Outside the user's project, whose uv constraints are about their code, not this runtime.
    subprocess.run(command, check=True, capture_output=True, cwd=cache_folder(), timeout=_FETCH_SECONDS)


@contextlib.contextmanager
def _fetching(what: str, step: str, fix: str) -> Iterator[Path]:
    """A folder to install into, while no other process fetches. A failure in the block becomes the user's error."""
    cache = cache_folder()
    try:
        with progress.step(step), staging(cache) as staged, locked(cache):
            yield staged
    except (OSError, subprocess.SubprocessError) as error:
        output = getattr(error, "stderr", None) or b""
        reason = output.decode(errors="replace").strip() or str(error)
        raise JaxshipError(f"cannot fetch {what}: {reason}", fix=fix) from None


def _fetch(release: str, folder: Path, gpu: bool) -> list[Path]:
    """Install a release's wheel as `folder`, whole or not at all, and return its libraries."""
    has_a_cpu_wheel = platform.machine() in ("x86_64", "AMD64")
    package = "tensorflow-cpu" if has_a_cpu_wheel and not gpu else "tensorflow"
    size = "with NVIDIA's libraries (about 3 GB, once)" if gpu else "(about 250 MB, once)"
    fix = "point to an installed one with --tensorflow, or set UV_DEFAULT_INDEX to your package mirror"
    with _fetching(f"{package} {release}", f"fetching TensorFlow {release} {size}", fix) as staged:
        if not _find_libraries(folder):  # Another process may have fetched it while we waited.
            _install([f"{package}=={release}"], staged)
            if gpu:
                _install(_nvidia_requirements(staged), staged)
            else:
                _keep_only_libraries(staged / "tensorflow")
            shutil.rmtree(folder, ignore_errors=True)
            reveal(staged, folder)
    found = _find_libraries(folder)
    if not found:
        raise JaxshipError(f"the {package} {release} wheel for this machine has no C++ libraries; use --tensorflow")
    return found
