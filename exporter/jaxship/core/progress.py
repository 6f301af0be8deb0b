"""Progress on standard error: a live display on a terminal, one plain line elsewhere."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_WORTH_SHOWING_BYTES = 256 * 2**20
_PATIENCE_SECONDS = 10.0


@contextmanager
def if_slow(description: str) -> Iterator[None]:
    """Work that is usually quick. While it is not, a line says every so often that it is still going on."""
    started = time.monotonic()
    is_done = threading.Event()

    def report() -> None:
        while not is_done.wait(_PATIENCE_SECONDS):
            print(f"{description}: {time.monotonic() - started:.0f} s so far", file=sys.stderr)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        is_done.set()
        reporter.join()


@contextmanager
def step(description: str) -> Iterator[None]:
    """A long wait of unknown length."""
    if not sys.stderr.isatty():
        print(description, file=sys.stderr)
        yield
        return
    from rich import console, progress

    columns = (progress.SpinnerColumn(), progress.TextColumn("{task.description}"), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as display:
        display.add_task(description, total=None)
        yield


@contextmanager
def transfer(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each count of bytes done. Small transfers show nothing."""
    if total < _WORTH_SHOWING_BYTES or not sys.stderr.isatty():
        if total >= _WORTH_SHOWING_BYTES:
            print(f"{description}: {total / 2**20:,.0f} MiB", file=sys.stderr)
        yield lambda _: None
        return
    from rich import console, progress

    columns = (progress.TextColumn(description), progress.BarColumn(), progress.DownloadColumn(binary_units=True))
    with progress.Progress(*columns, progress.TimeRemainingColumn(), console=console.Console(stderr=True)) as display:
        task = display.add_task(description, total=total)
        yield lambda count: display.advance(task, count)
