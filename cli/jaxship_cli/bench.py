"""jaxship bench"""

from typing import Any

import click

from jaxship_cli import options, output, recipes
from jaxship_versions import values
from jaxship_versions.errors import UsageError

_SECONDS_PER_SHAPE = 1
_SECONDS_UNDER_LOAD = 10
_SECONDS_PER_RATE = 5


@click.command("bench", short_help="Time a model's load, compilation and requests.")
@click.argument("path", type=recipes.BASE)
@options.pairs(
    "--size",
    "sizes",
    "DIM=N,N,...",
    values.whole_numbers,
    "Time these sizes instead of the model's buckets; repeatable.",
)
@click.option("--signature", metavar="NAME", help="[default: all, or under load the default one]")
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600, min_open=True),
    metavar="S",
    help="How long to time each shape, the clients, or each rate.  [default: 1, 10 or 5]",
)
@options.target("The release to run in.  [default: the model's own]")
@options.tensorflow
@options.json_flag
@options.device
@click.option("--clients", type=int, metavar="N", help="Send mixed sizes from this many clients at once.")
@click.option(
    "--url",
    metavar="URL",
    help="Send them to a running server instead, such as http://localhost:8501 or grpc://localhost:8500.",
)
@click.option(
    "--p99",
    metavar="TIME",
    help="Find the highest rate at which 99% of requests take at most this long, such as 20ms.",
)
def command(
    target: str | None,
    tensorflow: str | None,
    as_json: bool,
    device: str,
    clients: int | None,
    url: str | None,
    p99: str | None,
    seconds: float | None,
    **keywords: Any,
) -> None:
    """Time the model at PATH in real TensorFlow, on this machine: one request at a time, or under load.

    --clients send any size that the model takes, each as soon as it has its last answer, and wait for each shape that
    warmup has not compiled. With --p99, requests arrive at random moments, and do not wait for answers.

    To choose buckets, time a model that has none at the sizes you expect: --size s=16,32,64,128. Each bucket costs its
    compile time at every load, and a request costs the latency of the bucket above it.
    """
    from jaxship.runtime.process import Runtime
    from jaxship.serve import timing, traffic

    runtime = Runtime.of(target, tensorflow, device=device)
    if url is not None and runtime != Runtime():
        raise UsageError("--url names a running server, so it takes no --target, --tensorflow or --device")
    where = runtime if url is None else url
    if p99 is not None:
        if clients is not None:
            raise UsageError("--p99 sends requests at a rate, whatever the answers, so it takes no --clients")
        bound = values.duration(p99)
        result = traffic.highest_rate(seconds=seconds or _SECONDS_PER_RATE, bound=bound, where=where, **keywords)
        print_text = _print_rates
    elif clients is None and url is None:
        result = timing.bench(runtime=runtime, seconds=seconds or _SECONDS_PER_SHAPE, **keywords)
        print_text = _print_shapes
    else:
        result = traffic.bench(
            seconds=seconds or _SECONDS_UNDER_LOAD,
            clients=1 if clients is None else clients,
            where=where,
            **keywords,
        )
        print_text = _print_traffic
    if as_json:
        output.print_json(result)
    else:
        print_text(result)


def _print_shapes(result: dict[str, Any]) -> None:
    output.say(f"{_runtime_name(result)} loads it in {result['load_seconds']:.2f} s")
    rows = []
    for shape in result["shapes"]:
        rows.append(
            [
                shape["signature"],
                " ".join(f"{name}={size}" for name, size in shape["sizes"].items()),
                f"{shape['compile_seconds']:.2f}",
                _milliseconds(shape["p50_seconds"]),
                _milliseconds(shape["p90_seconds"]),
                _milliseconds(shape["p99_seconds"]),
                f"{shape['requests_per_second']:.1f}",
                f"{shape['rows_per_second']:.1f}",
            ]
        )
    output.print_table(["signature", "sizes", "compile s", "p50 ms", "p90 ms", "p99 ms", "requests/s", "rows/s"], rows)


def _print_traffic(result: dict[str, Any]) -> None:
    output.say(result.get("url") or _runtime_name(result))
    output.say(f"compiles are {result['compiles_counted_as']}")
    cells = {name: result.get(name) for name in ("signature", "clients", "compiles", "shapes", "requests", "failed")}
    cells["requests/s"] = f"{result['requests_per_second']:.1f}"
    cells["p50 ms"] = _milliseconds(result["p50_seconds"])
    cells["p99 ms"] = _milliseconds(result["p99_seconds"])
    output.print_table(list(cells), [list(cells.values())])


def _print_rates(result: dict[str, Any]) -> None:
    output.say(result.get("url") or _runtime_name(result))
    rows = []
    for trial in sorted(result["trials"], key=lambda trial: trial["requests_per_second"]):
        times = [_milliseconds(trial["p50_seconds"]), _milliseconds(trial["p99_seconds"])]
        verdict = "passed" if trial["passed"] else "too slow"
        if not trial["kept_up"] and not trial["failed"]:
            verdict = "a queue built up"
        rows.append([f"{trial['requests_per_second']:.1f}", trial["requests"], trial["failed"], *times, verdict])
    output.print_table(["requests/s", "requests", "failed", "p50 ms", "p99 ms", ""], rows)
    output.say(f"{result['compiles']} compiles before the search, counted as {result['compiles_counted_as']}")
    bound = _milliseconds(result["bound_seconds"])
    output.say(f"{result['requests_per_second']:.1f} requests a second keep the 99th percentile within {bound} ms")


def _runtime_name(result: dict[str, Any]) -> str:
    return f"TensorFlow {result['tensorflow']} on the {result['device_name']}"


def _milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{1000 * seconds:.2f}"
