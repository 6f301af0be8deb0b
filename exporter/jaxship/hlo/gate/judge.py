"""Checking a module's stamp, and every op, type, attribute and custom call on each platform's branch."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from jaxship.core.kinds import NO_REWRITE
from jaxship.core.problems import Problem, problem
from jaxship.hlo import branches
from jaxship.hlo.gate import custom_calls, encoding, locations, operations, stamps
from jaxship.hlo.gate.findings import Candidate, Finding
from jaxship.hlo.rewrites import sharding
from jaxship.hlo.stablehlo import Op
from jaxship_versions import Target


@dataclass(frozen=True)
class Judgement:
    """What the gate says of one module on one target."""

    problems: tuple[Problem, ...]
    """Every reason why the target cannot run the module."""
    bytecode: bytes
    """The module in the target's StableHLO version. Empty if there are problems."""


def judge(candidate: Candidate, target: Target, platforms: Sequence[str] = (), *, quick: bool = False) -> Judgement:
    """Find every problem on `platforms`, by default all of the stamp's. With `quick`, it may stop at the first."""
    platforms = platforms or candidate.stamp.runs_on
    problems = list(stamps.problems(candidate, target, platforms))
    if quick and problems:
        return Judgement(tuple(problems), b"")

    if not candidate.rewritten and sharding.is_annotated(candidate.module):
        candidate = _without_sharding(candidate)  # The other rules know only StableHLO.
    findings, bytecode = _find_and_encode(candidate, target)

    stored = candidate.stored
    if bytecode and stored and not candidate.rewritten:
        is_readable = functools.partial(stamps.readable, stored, candidate.module)
        if not is_readable(target):
            subject = f"StableHLO {stored.bytecode_version or 'of no stated version'}"
            problems.append(problem("bytecode", subject, is_readable))
    for found in _problems_of(findings, candidate, target, platforms):
        if candidate.rewritten and found.remedy == "retarget":  # Retargeting would apply the same rewrites again.
            found = dataclasses.replace(found, fix=NO_REWRITE, remedy=None)
        problems.append(found)

    if problems:
        return Judgement(tuple(problems), b"")
    return Judgement((), bytecode)


def _without_sharding(candidate: Candidate) -> Candidate:
    module = candidate.module.copy()
    sharding.remove_sharding(module, ())
    module.changed()
    return dataclasses.replace(candidate, module=module)


def _find_and_encode(candidate: Candidate, target: Target) -> tuple[list[Finding], bytes]:
    """Every rule's findings, and the module in the target's StableHLO, which is empty if that cannot express it."""
    module = candidate.module
    findings = list(custom_calls.findings(module, candidate.trusted_custom_calls))
    findings.extend(operations.findings(module, candidate.stamp))
    try:
        return findings, module.to_bytecode(target.bytecode_version)
    except ValueError as error:
        explained = {finding.op for finding in findings if finding.any_branch and not finding.runs_on(target, "cpu")}
        findings.extend(encoding.findings(module, target, explained, str(error)))
        return findings, b""


def _problems_of(
    findings: Sequence[Finding], candidate: Candidate, target: Target, platforms: Sequence[str]
) -> list[Problem]:
    """The findings that stop the target on some platform, as one problem for each of the user's lines."""

    @functools.cache
    def reachable(platform: str) -> set[Op]:
        return branches.reachable(candidate.module, candidate.stamp.platforms, platform)

    def failing_platforms(finding: Finding, other: Target) -> list[str]:
        lacking = [platform for platform in platforms if not finding.runs_on(other, platform)]
        if finding.any_branch:
            return lacking
        return [platform for platform in lacking if finding.op in reachable(platform)]

    def works(finding: Finding, other: Target) -> bool:
        return finding.proven_on(other) and not failing_platforms(finding, other)

    locator = locations.Locator(candidate.module)
    problems = []
    for finding in findings:
        failing = failing_platforms(finding, target)
        if not failing:
            continue
        subject = finding.subject
        if len(failing) < len(platforms):
            subject += f" (on {', '.join(failing)})"
        found = problem(finding.kind, subject, functools.partial(works, finding), finding.fix)
        lines = locator.find(finding.op)
        if not lines:
            problems.append(found)
        for line in lines:
            problems.append(dataclasses.replace(found, location=line))
    return list(dict.fromkeys(problems))
