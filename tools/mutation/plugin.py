"""A pytest plugin: for each mutant, the tests that reach its line, in one process with TensorFlow kept warm."""

import faulthandler
import itertools
import json
import os
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import jax
import pytest
from _pytest.runner import runtestprotocol

from jaxship.lower import program
from jaxship.pipeline import isolation, stored_tasks
from tools.mutation import ledger, mutants

_HANG = "a crash or a hang"
_NOWHERE = os.open(os.devnull, os.O_WRONLY)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--mutation-folder", type=Path)
    parser.addoption("--mutation-seconds", type=float, help="Without it, the tests' reach is measured.")


def _in_process(task: str, reply: type, path: Path, notify: object = None, **arguments: object) -> object:
    """A child process would run the code as it is on disk."""
    return getattr(stored_tasks, task)(path, **arguments)


def _passes(item: pytest.Item, usual_seconds: float = 600) -> bool:
    """A test that takes many times its usual time has hung, and ends the process."""
    program._lowered.clear()
    faulthandler.dump_traceback_later(20 + 5 * usual_seconds, exit=True, file=_NOWHERE)
    # The session stands in for the next test, so that its fixtures, the runtimes, stay.
    return not any(report.failed for report in runtestprotocol(item, log=False, nextitem=item.session))


def _reach(item: pytest.Item) -> dict[str, Any]:
    """The lines that a test runs in the files that are mutated, and how long it takes."""
    watch, lines, started = sys.monitoring, set(), time.monotonic()
    watched = {str(path): path.relative_to(mutants.SOURCE) for _, path in mutants.files()}

    def note(code: Any, line: int) -> object:
        if code.co_filename in watched:
            lines.add(f"{watched[code.co_filename]}:{line}")
        return watch.DISABLE

    watch.use_tool_id(watch.COVERAGE_ID, "mutation")
    watch.register_callback(watch.COVERAGE_ID, watch.events.LINE, note)
    watch.set_events(watch.COVERAGE_ID, watch.events.LINE)
    watch.restart_events()
    jax.clear_caches()
    passed = _passes(item)
    watch.set_events(watch.COVERAGE_ID, 0)
    watch.free_tool_id(watch.COVERAGE_ID)
    if not passed:
        pytest.exit(f"{item.nodeid} fails with no mutant", 3)
    return {"lines": sorted(lines), "seconds": time.monotonic() - started}


def _measure(items: list[pytest.Item], reach: ledger.Records) -> None:
    for item in items:
        if reach.claim(item.nodeid, None):
            try:
                reach[item.nodeid] = _reach(item)
            except BaseException:
                del reach[item.nodeid]
                raise


def _kill(items: list[pytest.Item], folder: Path, limit: float) -> None:
    reach, killers, kills = ledger.reach(folder), ledger.killers(folder), Counter()
    reached = {item: set(reach[item.nodeid]["lines"]) for item in items}
    seconds = {item: reach[item.nodeid]["seconds"] for item in items}
    chosen = set(json.loads((folder / "chosen.json").read_text()))
    mine = (each for each in mutants.everything() if each.name in chosen and killers.claim(each.name, _HANG))
    for earlier, mutant in enumerate(mine):
        places = {f"{mutant.path.relative_to(mutants.SOURCE)}:{line}" for line in mutant.lines}
        near = [item for item in items if places & reached[item]]
        # First those that are quick, are aimed at few lines, and have killed in this file before.
        cost = {item: seconds[item] * len(reached[item]) / (1 + 4 * kills[mutant.path, item]) for item in near}
        near.sort(key=cost.get)
        # Each further case of one test function promises less.
        turns = defaultdict(itertools.count)
        near.sort(key=lambda item: cost[item] * (1 + next(turns[item.originalname])))
        deadline = time.monotonic() + limit
        with mutants.applied(mutant):
            killer = next((t for t in near if time.monotonic() < deadline and not _passes(t, seconds[t])), None)
        kills[mutant.path, killer] += 1
        killers[mutant.name] = killer and killer.nodeid
        if killer and not _passes(killer, seconds[killer]):
            # A mutant has left something broken behind. If it may be an earlier one, a new process tries this again.
            if earlier:
                del killers[mutant.name]
            return


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool:
    folder, limit = (session.config.getoption(f"--mutation-{name}") for name in ("folder", "seconds"))
    isolation.call = _in_process
    if limit is None:
        _measure(session.items, ledger.reach(folder))
    else:
        _kill(session.items, folder, limit)
    return True
