"""Work on a stranger's module happens in a child process, because the native parser can crash or run away on one.

`call` is the parent's side. The child runs this module as its main program, and answers one request.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec

import jaxship_versions
from jaxship.core import JaxshipError, Notify, UsageError, notices
from jaxship.pipeline.replies import Failure
from jaxship.runtime import worker
from jaxship.runtime.child import Child, Died
from jaxship_versions import settings

T = TypeVar("T")

Task: TypeAlias = Literal["validate", "describe", "able_targets", "check", "retarget", "answers"]
"""The name of a function of `stored_tasks`."""


def call(task: Task, reply: type[T], path: Path, notify: Notify = notices.log, **arguments: object) -> T:
    """Run `task` in a child on the model at `path`, and return its result as a `reply`. The arguments are JSON."""
    request = {"task": task, "path": str(path), "arguments": arguments}
    try:
        # -P keeps the working directory, which may be the model, off the child's path.
        with contextlib.closing(Child(["-P", "-m", __name__], _child_environment())) as child:
            answer, _ = child.exchange(request)
    except Died as died:
        if died.status >= 0:
            raise  # A bug of ours, with the child's traceback.
        raise _killed_by(-died.status, path) from None
    for notice in answer["notices"]:
        notify(notice)
    if "failure" in answer:
        failure = msgspec.convert(answer["failure"], Failure)
        error_type = UsageError if failure.usage else JaxshipError
        raise error_type(failure.message, detail=failure.detail, location=failure.location, fix=failure.fix)
    return msgspec.convert(answer["reply"], reply)


def _child_environment() -> dict[str, str]:
    """This process's environment, in which the child finds the same packages, and JAX takes no accelerator."""
    environment = dict(os.environ)
    for name in settings.JAX_VARIABLES:
        environment.pop(name, None)
    library_folder = Path(__file__).parents[2]
    versions_folder = Path(jaxship_versions.__file__).parents[1]
    # The first entry is the script's folder or the working directory, and so is an empty one.
    inherited = [folder for folder in sys.path[1:] if folder]
    environment["PYTHONPATH"] = os.pathsep.join([str(library_folder), str(versions_folder), *inherited])
    environment["JAX_PLATFORMS"] = "cpu"
    return environment


def _killed_by(signal_number: int, path: Path) -> JaxshipError:
    how = f"crashed ({signal.strsignal(signal_number)})"
    if signal_number == signal.SIGALRM:
        how = "took too long"
    return JaxshipError(f"{path} holds a corrupt or too deeply nested module: the native parser {how}")


def _serve() -> None:
    """The child's main program."""
    replies = worker.private_stdout()
    request, _ = worker.receive(sys.stdin.buffer)
    noted: list[str] = []
    answer: dict[str, object] = {"number": request["number"], "notices": noted}
    try:
        answer["reply"] = _perform(request, noted.append)
    except JaxshipError as error:
        answer["failure"] = Failure(
            usage=isinstance(error, UsageError),
            message=error.message,
            detail=error.detail,
            location=error.location,
            fix=error.fix,
        )
    except RecursionError:
        answer["failure"] = Failure(usage=False, message=f"{request['path']} holds a module that is nested too deeply")
    worker.send(replies, msgspec.to_builtins(answer))
    os._exit(0)


def _perform(request: dict[str, Any], notify: Notify) -> object:
    # These import JAX, which the parent may never need.
    from jaxship.jax_compat import self_check
    from jaxship.pipeline import stored_tasks

    self_check.run(notify)
    task = getattr(stored_tasks, request["task"])
    return task(Path(request["path"]), **request["arguments"])


if __name__ == "__main__":
    _serve()
