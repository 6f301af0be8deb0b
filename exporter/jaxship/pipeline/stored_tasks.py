"""What the isolated child does with a stored model's modules. Each public function is a task of `isolation.call`."""

import contextlib
import dataclasses
import resource
import signal
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import msgspec

from jaxship.capture import exported
from jaxship.core import JaxshipError, UsageError, suggest
from jaxship.core.kinds import NO_REWRITE
from jaxship.core.options import CompileOptions
from jaxship.core.problems import Problem, Verdict
from jaxship.formats import SavedModel, records, stored
from jaxship.formats.inspection import ModuleInfo
from jaxship.formats.manifest import SignatureInfo, StampInfo
from jaxship.formats.stored import StoredModule
from jaxship.hlo import cost, parsing, stablehlo
from jaxship.hlo.bare import answers as bare_answers
from jaxship.hlo.bare import reading
from jaxship.hlo.gate.findings import Candidate
from jaxship.hlo.gate.judge import judge
from jaxship.hlo.restamp import restamp
from jaxship.hlo.stablehlo import Module
from jaxship.lower import program
from jaxship.pipeline import compiling
from jaxship.pipeline.replies import Described, Judged, Rewritten
from jaxship_versions import Settings, Stamp, Target, all_targets, find_target

# Parsing gets a fixed allowance of time and of memory, and more of each for every byte.
_PARSE_SECONDS = 10
_PARSE_BYTES_PER_SECOND = 2**20
_PARSE_MEMORY = 2**31
_PARSE_MEMORY_PER_BYTE = 200
_ANSWER_SECONDS = 600  # A loop may never end on made-up values.

_AFTER_THE_OTHERS = "jaxship can rewrite this, once the other problems are gone"


class _Opened(NamedTuple):
    """A stored module, and the result of parsing its bytecode."""

    stored: StoredModule
    parsed: Module

    @property
    def candidate(self) -> Candidate:
        """The module under its own stamp, for the gate."""
        return Candidate(self.parsed, self.stored.stamp, self.stored)


def validate(path: Path) -> bool:
    """Parse the model's modules, which raises or kills the child if one is corrupt."""
    _open(path)
    return True


def describe(path: Path, *, sizes: Mapping[str, int] | None, text: bool) -> Described:
    """Describe each module: with its cost at `sizes` if they are given, and with its StableHLO if `text` is set."""
    signature, modules = _open(path)
    dimensions = _distinct(cost.variables(module.stored, module.parsed) for module in modules)
    for name in sizes or ():
        if name not in dimensions:
            raise UsageError(f"the model has no dimension {name!r} (it has {dimensions}){suggest(name, dimensions)}")
    infos = [_module_info(module, sizes, text) for module in modules]
    return Described(infos, signature)


def able_targets(path: Path) -> list[str]:
    """The targets that can run the model on a CPU: its own branch, or with the platform opt-out its first."""
    _, modules = _open(path, served_only=True)
    able = [target.name for target in all_targets()]
    for module in modules:
        stamp = module.stored.stamp
        platforms = ("cpu",) if "cpu" in stamp.runs_on else stamp.platforms[:1]
        own = _targets_that_run(module, platforms)
        able = [name for name in able if name in own]
    return able


def check(path: Path, *, target: str, platforms: Sequence[str], has_other_problems: bool) -> Judged:
    """Judge the modules that serving runs, and find out whether retargeting, which must mend them all, would do.

    That is tried only if they have problems, or if the model `has_other_problems` that call for retargeting.
    """
    _, modules = _open(path, platforms)
    chosen = find_target(target)
    problems = []
    for module in modules:
        if module.stored.signatures:
            problems += _attributed(module.stored, judge(module.candidate, chosen, platforms).problems)
    retarget_would_mend = False
    if modules and (problems or has_other_problems):
        remaining = _rewrite(modules, chosen, chosen.highest_version, platforms, None).problems
        retarget_would_mend = not remaining and _can_be_exported_again(path, chosen, platforms)
        if not retarget_would_mend:
            problems = _without_advice_to_retarget(problems, remaining)
    stamps = [module.stored.stamp for module in modules]
    judged_platforms = platforms or _distinct(stamp.runs_on for stamp in stamps)
    trusted = sorted(_distinct(stamp.trusted_custom_calls for stamp in stamps))
    distinct_problems = tuple(dict.fromkeys(problems))  # Modules of one signature may share a line.
    return Judged(Verdict(chosen.name, tuple(judged_platforms), distinct_problems, retarget_would_mend), trusted)


def retarget(
    path: Path, *, target: str, version: int, platforms: Sequence[str], checks: Sequence[str] | None
) -> Rewritten:
    """Rewrite and judge every module. `platforms` are added to its own, and `checks`, if given, replace its own."""
    signature, modules = _open(path, platforms)
    rewritten = _rewrite(modules, find_target(target), version, platforms, checks)
    return msgspec.structs.replace(rewritten, signature=signature)


def answers(path: Path, *, platforms: Sequence[str]) -> bytes:
    """Run a StableHLO file on synthetic requests, and return them with its answers, as records."""
    with _parsing_limits(path.stat().st_size):
        bare = reading.read(path, platforms)
    signal.alarm(_ANSWER_SECONDS)
    return b"".join(records.encode(bare_answers.probes(bare)))


def _can_be_exported_again(path: Path, target: Target, platforms: Sequence[str]) -> bool:
    """Whether JAX can lower a call of a jax.export file, which is how one is retargeted. True of any other model."""
    file = stored.export_file(path)
    if file is None or stored.is_stablehlo(file):
        return True
    function, module = parsing.read_export(file)
    all_platforms = tuple(_distinct([module.stamp.platforms, platforms]))
    stamp = Stamp(target.highest_version, all_platforms, module.stamp.disabled_checks)
    options = CompileOptions(Settings(target, stamp, origins={}))
    try:
        with jax.enable_x64(parsing.has_64_bits(function)):
            compiling.compile_model(exported.model_of(function, file), options, lambda _: None)
    except JaxshipError:
        return False
    return True


@contextlib.contextmanager
def _parsing_limits(size: int) -> Iterator[None]:
    """Bound the time and memory of parsing `size` bytes, whatever lengths they claim."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    used = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # It counts in KiB.
    limit = used + _PARSE_MEMORY + _PARSE_MEMORY_PER_BYTE * size
    if soft != resource.RLIM_INFINITY:
        limit = min(limit, soft)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    signal.alarm(_PARSE_SECONDS + size // _PARSE_BYTES_PER_SECOND)
    try:
        yield
    finally:
        signal.alarm(0)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _open(
    path: Path, platforms: Sequence[str] = (), *, served_only: bool = False
) -> tuple[SignatureInfo | None, list[_Opened]]:
    """Return the signature, if `path` is a file, and the parsed modules. A StableHLO file is read for `platforms`."""
    signature = None
    file = stored.export_file(path)
    if file and stored.is_stablehlo(file):
        with _parsing_limits(file.stat().st_size):
            bare = reading.read(file, platforms)
        return bare.signature, [_Opened(bare.stored, bare.module)]
    if file:
        with _parsing_limits(file.stat().st_size):
            function, only_module = parsing.read_export(file)
        signature = SignatureInfo.of(*exported.signature_of(function))
        modules = [only_module]
    else:
        modules = list(stored.modules(SavedModel(path)))
        if served_only:
            modules = [module for module in modules if module.signatures]
    with _parsing_limits(sum(len(module.bytecode) for module in modules)):
        return signature, [_Opened(module, parsing.parse(module)) for module in modules]


def _distinct(groups: Iterable[Iterable[str]]) -> list[str]:
    """The names in all the groups, each once, in the order in which they first appear."""
    names: dict[str, None] = {}
    for group in groups:
        names.update(dict.fromkeys(group))
    return list(names)


def _module_info(module: _Opened, sizes: Mapping[str, int] | None, text: bool) -> ModuleInfo:
    custom_calls = Counter(stablehlo.call_target(op) for op in module.parsed.ops(stablehlo.CUSTOM_CALL))
    operations = Counter(op.name for op in module.parsed.all_ops() if op.name != "builtin.module")
    dimensions = cost.variables(module.stored, module.parsed)
    targets = _targets_that_run(module)
    request_cost = None
    if sizes is not None and module.stored.signatures:
        request_cost = cost.analyze(module.stored, module.parsed, sizes)
    return ModuleInfo(
        name=module.stored.name,
        signatures=list(module.stored.signatures),
        stamp=StampInfo.of(module.stored.stamp),
        bytecode_version=module.stored.bytecode_version,
        bytecode_bytes=len(module.stored.bytecode),
        dimensions=dimensions,
        custom_calls=dict(custom_calls.most_common()),
        ops=dict(operations.most_common()),
        targets=targets,
        cost=request_cost,
        stablehlo=module.parsed.text(elide=True) if text else None,
    )


def _targets_that_run(module: _Opened, platforms: Sequence[str] = ()) -> list[str]:
    names = []
    for target in all_targets():
        if not judge(module.candidate, target, platforms, quick=True).problems:
            names.append(target.name)
    return names


def _attributed(module: StoredModule, problems: Sequence[Problem]) -> list[Problem]:
    """The problems, each naming the first signature that calls the module."""
    signature = next(iter(module.signatures), f"(gradient module {module.name})")
    attributed = []
    for problem in problems:
        location = problem.location and reading.located(problem.location, module.name)
        attributed.append(dataclasses.replace(problem, signature=signature, location=location))
    return attributed


def _without_advice_to_retarget(problems: Sequence[Problem], remaining: Sequence[Problem]) -> list[Problem]:
    """The problems with other fixes, for a model that `retarget` would refuse because of `remaining`."""
    unmended = {(problem.kind, problem.message) for problem in remaining}
    reworded = []
    for problem in problems:
        if problem.remedy is not None:
            fix = NO_REWRITE if (problem.kind, problem.message) in unmended else _AFTER_THE_OTHERS
            problem = dataclasses.replace(problem, fix=fix, remedy=None)
        reworded.append(problem)
    return reworded


def _rewrite(
    modules: Sequence[_Opened], target: Target, version: int, platforms: Sequence[str], checks: Sequence[str] | None
) -> Rewritten:
    stamps = []
    programs = []
    notices: list[str] = []
    problems = []
    for module in modules:
        old = module.stored.stamp
        # No version that we write may leave the list empty, so a module that runs anywhere lists every platform.
        all_platforms = tuple(_distinct([old.runs_on, platforms]))
        disabled_checks = old.disabled_checks if checks is None else tuple(checks)
        stamp, finished = _rewrite_module(module, Stamp(version, all_platforms, disabled_checks), target, platforms)
        stamps.append(stamp)
        programs.append(finished)
        notices += finished.notices
        problems += _attributed(module.stored, finished.problems)
    return Rewritten(
        stamps=stamps,
        modules=[finished.module for finished in programs],
        passes=tuple(_distinct(finished.rewrites for finished in programs)),
        notices=notices,
        problems=list(dict.fromkeys(problems)),
    )


def _rewrite_module(
    module: _Opened, stamp: Stamp, target: Target, named_platforms: Sequence[str]
) -> tuple[Stamp, program.JudgedModule]:
    """Rewrite one module for `stamp`. One that listed no platform falls back on those that the user has named."""
    has_fallback = not module.stored.stamp.platforms and len(named_platforms) > 0
    if not has_fallback:
        return stamp, _finish(module.stored, module.parsed, stamp, target)
    for_all = _finish(module.stored, module.parsed.copy(), stamp, target)
    if not for_all.problems:
        return stamp, for_all
    notice = (
        f"module {module.stored.name!r} listed no platform, and is now for {' and '.join(named_platforms)} alone, "
        f"since {target.name} cannot run it on all: {for_all.problems[0].message}"
    )
    narrow_stamp = dataclasses.replace(stamp, platforms=tuple(named_platforms))
    narrowed = _finish(module.stored, module.parsed, narrow_stamp, target)
    return narrow_stamp, dataclasses.replace(narrowed, notices=(*narrowed.notices, notice))


def _finish(module: StoredModule, parsed: Module, stamp: Stamp, target: Target) -> program.JudgedModule:
    """Restamp `parsed` in place, and take it through the rewrites and the gate."""
    restamp(parsed, module.stamp, stamp)
    return program.finish(Candidate(parsed, stamp, module), target)
