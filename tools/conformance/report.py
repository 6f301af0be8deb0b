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

PEER = "jax2tf_under_"
"""Then the version of JAX."""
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


def _outcomes(records: Records, target: str) -> list[object]:
    counts = Counter(result["status"] for result in results(records, target))
    return [counts["right"], counts["refused"] + counts[_NO_DTYPE], counts["failed late"], counts["wrong"]]


def _programs(records: Records, target: str) -> str:
    programs = [result["status"] == "right" for result in results(records, target, "programs")]
    return f"{sum(programs)} of {len(programs)}"


def table(ours: Records) -> str:
    header = ["Target", "Right", "Refused", "Failed late", "Wrong", "Crashed", "Share right", "Whole programs right"]
    rows = [
        [
            target,
            *_outcomes(ours, target),
            sum(r["status"] == "crashed" for r in found),
            f"{share_right(found):.1%}",
            _programs(ours, target),
        ]
        for target in (t.name for t in all_targets())
        if (found := results(ours, target))
    ]
    return f"{_sizes(ours)}.\n\n{docs.table(header, rows)}"


def padding(ours: Records) -> str:
    """How many of the cases with symbolic sizes are padded, and what keeps the others from it."""
    rows = []
    reasons = Counter[str]()
    for target in (t.name for t in all_targets() if results(ours, t.name)):
        symbolic = [result for result in results(ours, target) if "padded" in result]
        padded = [result for result in symbolic if result["padded"]]
        right = sum(result["status"] == "right" for result in padded)
        rows.append([target, len(symbolic), len(padded), f"{len(padded) / max(len(symbolic), 1):.1%}", right])
        unpadded = [result["unpadded"] for result in symbolic if not result["padded"]]
        reasons = Counter(re.sub(r"^\w+ is | at \S+.*|;.*", "", reason) for reason in unpadded)
    listed = ", ".join(f"{reason} ({count})" for reason, count in reasons.most_common())
    table = docs.table(["Target", "Symbolic cases", "Padded", "Share", "Right, of those"], rows)
    return f"{table}\n\nIn the others, a dimension is {listed or 'never left unpadded'}."


def peer_table(peers: dict[str, Records]) -> str:
    header = ["Target"]
    for version in peers:
        header += [f"JAX {version}: right / refused / late / wrong", "Share right", "Whole programs right"]
    rows = []
    for target in (t.name for t in all_targets() if any(results(peer, t.name) for peer in peers.values())):
        rows.append([target])
        for peer in peers.values():
            outcomes = " / ".join(map(str, _outcomes(peer, target)))
            rows[-1] += [outcomes, f"{share_right(results(peer, target)):.1%}", _programs(peer, target)]
    sizes = " ".join(f"Under JAX {version}: {_sizes(peer)}." for version, peer in peers.items())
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
    return docs.table(["Refusal", "Cases", "Targets"], rows) if rows else "jaxship refused none of these cases."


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
    versions = sorted({path.stem.removeprefix(PEER).rpartition("-")[0] for path in folder.glob(f"{PEER}*.jsonl")})
    ours, peers = read(folder, "jaxship"), {version: read(folder, PEER + version) for version in versions}
    every = {f"{name} under JAX {version}": r for version, peer in peers.items() for name, r in peer.items()}
    sections = {"conformance": table(ours), "padding": padding(ours), "refused": refusals(ours)} if ours else {}
    sections |= {"peer": peer_table(peers), "check": check_agreement(every)} if peers else {}
    print(*sections.values(), sep="\n\n")
    for name, text in sections.items() if write_docs else ():
        docs.fill("conformance.md", name, text)
    failures = violations(read(folder, exporter), exporter)
    print(*failures, sep="\n")
    return int(bool(failures))
