"""A pytest plugin: for each mutant, the tests that reach its line, in one process with TensorFlow kept warm."""

import itertools
import json
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from jaxship.lower import program
from jaxship.pipeline import isolation, stored_tasks
from tools.mutation import mutants


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--mutation-folder", type=Path)
    parser.addoption("--mutation-seconds", type=float)


def _in_process(task: str, reply: type, path: Path, notify: object = None, **arguments: object) -> object:
    """A child process would run the code as it is on disk."""
    return getattr(stored_tasks, task)(path, **arguments)


def _passes(item: pytest.Item) -> bool:
    program._lowered.clear()
    # The session stands in for the next test, so that its fixtures, the runtimes, stay.
    return not any(report.failed for report in runtestprotocol(item, log=False, nextitem=item.session))


def _reach(item: pytest.Item) -> dict[str, Any]:
    """The lines of ours that a test runs, and how long it takes."""
    watch, lines, started = sys.monitoring, set(), time.monotonic()

    def note(code: Any, line: int) -> object:
        if code.co_filename.startswith(str(mutants.SOURCE)):
            lines.add(f"{Path(code.co_filename).relative_to(mutants.SOURCE)}:{line}")
        return watch.DISABLE

    watch.use_tool_id(watch.COVERAGE_ID, "mutation")
    watch.register_callback(watch.COVERAGE_ID, watch.events.LINE, note)
    watch.set_events(watch.COVERAGE_ID, watch.events.LINE)
    watch.restart_events()
    passed = _passes(item)
    watch.set_events(watch.COVERAGE_ID, 0)
    watch.free_tool_id(watch.COVERAGE_ID)
    if not passed:
        pytest.exit(f"{item.nodeid} fails with no mutant", 3)
    return {"test": item.nodeid, "lines": sorted(lines), "seconds": time.monotonic() - started}


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool:
    folder = session.config.getoption("--mutation-folder")
    isolation.call = _in_process
    with (folder / "reach.jsonl").open("a+", buffering=1) as file:
        file.seek(0)
        known = {record["test"]: record for record in map(json.loads, file)}
        for item in session.items:
            if item.nodeid not in known:
                known[item.nodeid] = _reach(item)
                print(json.dumps(known[item.nodeid]), file=file)
    reached = {item: set(known[item.nodeid]["lines"]) for item in session.items}
    waiting, kills = set(json.loads((folder / "waiting.json").read_text())), Counter()
    with (folder / "results.jsonl").open("a", buffering=1) as file:
        for mutant in (each for each in mutants.everything() if each.name in waiting):
            # If this is the last word on it, it has crashed or hung the process.
            print(json.dumps({"mutant": mutant.name, "killer": "a crash or a hang"}), file=file)
            places = {f"{mutant.path.relative_to(mutants.SOURCE)}:{line}" for line in mutant.lines}
            items = [item for item in session.items if places & reached[item]]
            items.sort(key=lambda item: known[item.nodeid]["seconds"] / (1 + 4 * kills[mutant.path, item]))
            # Each test function gets a turn before any gets a second.
            turns = defaultdict(itertools.count)
            items = [
                item
                for _, item in sorted(
                    ((next(turns[item.originalname]), item) for item in items), key=lambda pair: pair[0] // 3
                )
            ]
            deadline = time.monotonic() + session.config.getoption("--mutation-seconds")
            with mutants.applied(mutant):
                killer = next((item for item in items if time.monotonic() < deadline and not _passes(item)), None)
            kills[mutant.path, killer] += 1
            print(json.dumps({"mutant": mutant.name, "killer": killer and killer.nodeid}), file=file)
    return True
