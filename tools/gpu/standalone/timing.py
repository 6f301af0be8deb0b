"""Timing one request on several models."""

import math
import statistics

from tools.gpu.standalone import verdicts
from tools.gpu.standalone.process import Entry, Failed, Machine, TensorFlow

_TURNS = 8
_SECONDS_A_TURN = 0.05
_FIRST_CALLS = 3


def in_turns(row: Entry, machine: Machine, usual: TensorFlow, without_flags: TensorFlow) -> Entry:
    """The row's models take turns. The ratio is the first one's median over the second's."""
    arrays = machine.arrays(row["request"])
    loaded = _loaded(row["models"], usual, without_flags)

    def run(name: str, repeat: int) -> tuple[Entry, list[float]]:
        tensorflow, model = loaded[name]
        try:
            outputs, seconds = tensorflow.run(model, arrays, repeat)
        except Failed as error:
            raise Failed(f"{name}: {error}") from None
        return verdicts.verdict(outputs, arrays), seconds

    results = {}
    calls_a_turn = {}
    for name in row["models"]:
        verdict, seconds = run(name, _FIRST_CALLS)
        results[name] = {**verdict, "first_call_s": seconds[0], **row["models"][name]["nodes"]}
        calls_a_turn[name] = math.ceil(_SECONDS_A_TURN / seconds[-1])

    times: dict[str, list[float]] = {name: [] for name in results}
    for name in list(results) * _TURNS:
        _, seconds = run(name, calls_a_turn[name])
        times[name] += seconds
    for name, result in results.items():
        result["ms"] = 1000 * statistics.median(times[name])
        result["repeat"] = len(times[name])

    ours, *others = results.values()
    summary = {"status": ours["status"]}
    if others:
        summary["ratio"] = ours["ms"] / others[0]["ms"]
    return summary | results


def _loaded(models: Entry, usual: TensorFlow, without_flags: TensorFlow) -> dict[str, tuple[TensorFlow, Entry]]:
    """Each model, in the process that has its XLA flags."""
    loaded = {}
    for tensorflow, lacks_flags in ((usual, False), (without_flags, True)):
        own = {name: model for name, model in models.items() if ("without_flags" in model) == lacks_flags}
        if own:
            for name, model in zip(own, tensorflow.keep_only(list(own.values()))):
                loaded[name] = (tensorflow, model)
    return loaded
