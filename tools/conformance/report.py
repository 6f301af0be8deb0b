"""Tables and a verdict from the records of a run."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxship_versions.targets import all_targets
from tools import docs

Records = dict[str, dict[str, Any]]

_BAD = ("crashed", "failed late", "wrong")
_NO_DTYPE = "dtype not in release"


def read(folder: Path, exporter: str) -> Records:
    """The last record of each case. A line that a killed worker left unfinished is skipped."""
    lines = [line for path in sorted(folder.glob(f"{exporter}-*.jsonl")) for line in path.read_text().splitlines()]
    records = sorted((json.loads(line) for line in lines if line.endswith("}")), key=lambda record: record["time"])
    return {record["case"]: record for record in records}


def settled(record: dict[str, Any] | None) -> bool:
    return bool(record) and all(result["status"] not in _BAD for result in record["results"].values())


def results(records: Records, target: str, suite: str | None = None) -> list[dict[str, Any]]:
    return [r["results"][target] for r in records.values() if target in r["results"] and suite in (None, r["suite"])]


def share_right(found: Iterable[dict[str, Any]]) -> float:
    counts = Counter(result["status"] for result in found)
    return counts["right"] / max(1, counts.total() - counts[_NO_DTYPE])


def table(ours: Records, peer: Records) -> str:
    header = ["Target", "Right", "Refused", "Failed late", "Wrong", "Crashed", "Share right", "Whole programs right"]
    header += ["jax2tf: right", "Refused", "Failed late", "Wrong", "Whole programs right"] if peer else []
    rows = []
    for target in (t.name for t in all_targets() if results(ours, t.name)):
        row = [target]
        for records in filter(None, (ours, peer)):
            counts = Counter(result["status"] for result in results(records, target))
            programs = [result["status"] == "right" for result in results(records, target, "programs")]
            row += [counts["right"], counts["refused"] + counts[_NO_DTYPE], counts["failed late"], counts["wrong"]]
            row += [counts["crashed"], f"{share_right(results(ours, target)):.1%}"] if records is ours else []
            row.append(f"{sum(programs)} of {len(programs)}")
        rows.append(row)
    sizes = f"jaxship ran {_sizes(ours)}." + (f" jax2tf ran {_sizes(peer)}." if peer else "")
    return f"{sizes}\n\n{docs.table(header, rows)}"


def _sizes(records: Records) -> str:
    suites = Counter(record["suite"] for record in records.values() if record["results"])
    return ", ".join(f"{count} {suite}" for suite, count in sorted(suites.items()))


def refusals(ours: Records) -> str:
    reasons: dict[str, tuple[set[str], set[str]]] = {}
    for name, record in ours.items():
        for target, result in record["results"].items():
            if result["status"] in ("refused", _NO_DTYPE):
                cases, targets = reasons.setdefault(_reason(result["detail"]), (set(), set()))
                cases.add(name)
                targets.add(target)
    rows = [
        [reason, len(cases), " to ".join(dict.fromkeys([min(ts), max(ts)]))]
        for reason, (cases, ts) in sorted(reasons.items())
    ]
    return docs.table(["Refusal", "Cases", "Targets"], rows)


def _reason(detail: str) -> str:
    """A refusal without the place in the program that it names."""
    return re.sub(r"^.*\.py:\d+ ", "", detail)[:160]


def check_agreement(peer: Records) -> str:
    rows = []
    for target in (t.name for t in all_targets() if results(peer, t.name)):
        verdicts = Counter((r["check"], r["status"] != "failed late") for r in results(peer, target) if "check" in r)
        rows.append(
            [target, verdicts[True, True], verdicts[False, False], verdicts[True, False], verdicts[False, True]]
        )
    return docs.table(["Target", "Passed, and runs", "Refused, and fails", "False passes", "False refusals"], rows)


def violations(records: Records, exporter: str) -> list[str]:
    def bad(result: dict[str, Any]) -> bool:
        return (
            result["status"] in _BAD
            if exporter == "jaxship"
            else result.get("check", False) and result["status"] == "failed late"
        )

    found = [
        f"{t} {name}: {r['status']}: {r['detail']}"
        for name, rec in records.items()
        for t, r in rec["results"].items()
        if bad(r)
    ]
    for target in all_targets() if exporter == "jaxship" else ():
        needed, own = 0.99 if target.serving_gpu else 0.97, results(records, target.name)
        if len(own) >= 1000 and share_right(own) < needed:
            found.append(f"{target.name}: {share_right(own):.1%} right, under {needed:.0%}")
    return found


def conclude(folder: Path, exporter: str, write_docs: bool) -> int:
    ours, peer = read(folder, "jaxship"), read(folder, "jax2tf")
    sections = {"conformance": table(ours, peer), "refused": refusals(ours)} if ours else {}
    sections |= {"check": check_agreement(peer)} if peer else {}
    print(*sections.values(), sep="\n\n")
    for name, text in sections.items() if write_docs else ():
        docs.fill("conformance.md", name, text)
    failures = violations(ours if exporter == "jaxship" else peer, exporter)
    print(*failures, sep="\n")
    return int(bool(failures))
