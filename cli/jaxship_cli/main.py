"""The command group, and how errors and notices reach the terminal."""

import contextlib
import importlib
import logging
from collections.abc import Iterator
from typing import Any

import click

from jaxship_cli.output import failure, print_json, printable
from jaxship_versions import settings
from jaxship_versions.errors import JaxshipError, UsageError, suggest

# Each is the `command` of the module of that name. `--help` lists them in this order.
COMMANDS = (
    "export",
    "verify",
    "run",
    "targets",
    "config",
    "inspect",
    "check",
    "retarget",
    "deploy",
    "serve",
    "bench",
    "diff",
    "versions",
    "rollback",
    "prune",
)
_FAILED = 1
_WRONG_USAGE = 2


class _NoticeHandler(logging.Handler):
    """Prints the library's log on standard error, and marks its warnings as notices."""

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage(), lines=True)
        if record.levelno > logging.INFO:
            text = f"notice: {text}"
        click.echo(text, err=True)


@contextlib.contextmanager
def _showing_notices() -> Iterator[None]:
    """Send the library's log to the terminal alone, until the block ends."""
    logger = logging.getLogger("jaxship")
    handler = _NoticeHandler()
    old_level = logger.level
    old_propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # The user's module may set up the root logger.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(old_level)
        logger.propagate = old_propagate


@contextlib.contextmanager
def _failing_as_json(wanted: bool) -> Iterator[None]:
    """If `wanted`, print an exception that passes through as JSON, beside what goes to standard error."""
    try:
        yield
    except (click.exceptions.Exit, BrokenPipeError):
        raise
    except Exception as error:
        if wanted:
            print_json(_failure_of(error))
        raise


def _failure_of(error: Exception) -> dict[str, object]:
    if isinstance(error, JaxshipError):
        return failure(error, error.kind, error.location, error.fix)
    if isinstance(error, click.UsageError):
        return failure(error.format_message(), "usage")
    if isinstance(error, click.ClickException):
        return failure(error.format_message(), "failure")
    kind = "failure" if isinstance(error, OSError | click.Abort) else "bug"
    return failure(f"{type(error).__name__}: {error}", kind)


class _Commands(click.Group):
    """A group that imports each command when it is asked for, and prints the user's errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            command: click.Command = importlib.import_module(f"jaxship_cli.{cmd_name}").command
            return command
        hint = suggest(cmd_name, COMMANDS)
        if hint and not ctx.resilient_parsing:
            ctx.fail(f"no such command {cmd_name!r}{hint}")
        return None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _showing_notices(), _failing_as_json("--json" in ctx.args):
                settings.make_environment_safe_for_jax()
                return super().invoke(ctx)
        except JaxshipError as error:
            click.echo(f"error: {printable(error, lines=True)}", err=True)
            ctx.exit(_WRONG_USAGE if isinstance(error, UsageError) else _FAILED)
        except BrokenPipeError:
            raise  # Click ends quietly.
        except OSError as error:
            click.echo(f"error: {printable(error)}", err=True)
            ctx.exit(_FAILED)


@click.group(
    "jaxship", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="jaxship")
def main() -> None:
    """Export JAX functions as SavedModels that run on the TensorFlow you have deployed.

    A command that takes a model's path or a base folder also takes the name of a recipe in pyproject.toml.

    Exit status: 0 done, 1 the model or the check failed, 2 wrong usage.
    """
