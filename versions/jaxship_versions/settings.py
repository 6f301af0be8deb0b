"""Settings: the one place that reads flags, the environment and `[tool.jaxship]`. The first source wins."""

import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from jaxship_versions import serialization
from jaxship_versions.errors import UsageError, suggest
from jaxship_versions.stamp import Stamp, parse_checks, parse_platforms
from jaxship_versions.targets import DEFAULT_TARGET, Target, all_targets, find_target, oldest_target

DEFAULT_PLATFORMS = ("cuda", "cpu")
JAX_VARIABLES = ("JAX_EXPORT_CALLING_CONVENTION_VERSION", "JAX_SERIALIZATION_VERSION")

# Setting: its flag, then its environment variables in order of precedence.
_SOURCES = {
    "target": ("--target", "JAXSHIP_TARGET"),
    "serialization-version": ("--serialization-version", "JAXSHIP_SERIALIZATION_VERSION", *JAX_VARIABLES),
    "platforms": ("--platform", "JAXSHIP_PLATFORMS"),
    "disabled-checks": ("--disable-check", "JAXSHIP_DISABLED_CHECKS"),
}

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """A target and a stamp that it accepts, with where each value came from."""

    target: Target
    stamp: Stamp
    origins: Mapping[str, str]


def resolve(
    *,
    target: str | None = None,
    serialization_version: int | str | None = None,
    platforms: str | Sequence[str] | None = None,
    disabled_checks: str | Sequence[str] | None = None,
    jax_flags: Mapping[str, int] | None = None,
) -> Settings:
    """Resolve every setting. `jax_flags` holds JAX's version flags that a program has set, by their names."""
    flags = dict(zip(_SOURCES, (target, serialization_version, platforms, disabled_checks)))
    project_file, project = _read_project(Path.cwd())
    origins = dict.fromkeys(_SOURCES, "default")

    def setting(name: str, parse: Callable[[object], T]) -> T | None:
        flag, *variables = _SOURCES[name]
        candidates: list[tuple[str, object]] = [(flag, flags[name])]
        for variable in variables:
            candidates.append((f"--{variable.lower()}", (jax_flags or {}).get(variable.lower())))
            candidates.append((variable, _variable(variable)))
        candidates.append((f"[tool.jaxship] in {project_file}", project.get(name)))
        for origin, value in candidates:
            if value is not None:
                origins[name] = origin
                try:
                    return parse(value)
                except UsageError as error:
                    raise UsageError(f"{origin}: {error}") from None
        return None

    chosen = setting("target", lambda value: find_target(str(value)))
    pin = setting("serialization-version", _parse_version)
    if chosen is None and pin is not None:
        number = serialization.NEWEST if pin == "max" else pin
        chosen = oldest_target(lambda candidate: number in candidate.serialization_versions)
        origins["target"] = f"the oldest that accepts version {number} from {origins['serialization-version']}"
    chosen = chosen or find_target(DEFAULT_TARGET)
    if pin is None:
        origins["serialization-version"] = "default (the target's highest)"
    version = pin if isinstance(pin, int) else chosen.highest_version
    if version not in chosen.serialization_versions:
        accepting = [candidate.name for candidate in all_targets() if version in candidate.serialization_versions]
        raise UsageError(
            f"serialization version {version} (from {origins['serialization-version']}) is not accepted by "
            f"{chosen.name} (from {origins['target']}), whose highest is {chosen.highest_version}",
            fix=f"drop the pin, or name {accepting[0]} or newer",
        )
    stamp = Stamp(
        version,
        setting("platforms", lambda value: parse_platforms(_strings(value))) or DEFAULT_PLATFORMS,
        setting("disabled-checks", lambda value: parse_checks(_strings(value))) or (),
    )
    return Settings(chosen, stamp, origins)


def installed_tensorflow() -> str | None:
    """The TensorFlow that the user wants models run in, in place of a fetched one."""
    return _variable("JAXSHIP_TENSORFLOW")


def cache_folder() -> str | None:
    return _variable("JAXSHIP_CACHE")


def make_environment_safe_for_jax() -> None:
    """JAX crashes on import if one of its version variables is not an integer. Drop blank ones, refuse the rest."""
    for name in JAX_VARIABLES:
        value = _variable(name)
        if value is None:
            os.environ.pop(name, None)
        elif not value.isdecimal():
            raise UsageError(
                f"{name}: JAX needs a whole number, not {value!r}; JAXSHIP_SERIALIZATION_VERSION takes max"
            )


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _parse_version(value: object) -> int | str:
    text = str(value).strip().lower()
    if text == "max":
        return text
    for version in serialization.VERSIONS:
        if text.removeprefix("v").lstrip("0") == str(version.number):
            return version.number
    raise UsageError(
        f"serialization version {value!r} is not one of {serialization.OLDEST} to {serialization.NEWEST}, or max"
    )


def _strings(value: object) -> list[str]:
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, list | tuple | set | frozenset) or not all(isinstance(item, str) for item in values):
        raise UsageError(f"expected a list of names, got {value!r}")
    return list(values)


def _read_project(start: Path) -> tuple[Path | None, dict[str, object]]:
    """The `[tool.jaxship]` table of the nearest pyproject.toml that has one."""
    for path in (folder / "pyproject.toml" for folder in (start, *start.parents)):
        if not path.is_file():
            continue
        try:
            # Floats stay text, so that `target = 2.20` does not become 2.2.
            tools = tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=str).get("tool")
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(f"cannot read {path}: {error}") from None
        if not isinstance(tools, dict) or "jaxship" not in tools:
            continue
        if not isinstance(tools["jaxship"], dict):
            raise UsageError(f"tool.jaxship in {path} must be a table")
        table: dict[str, object] = {}
        for key, value in tools["jaxship"].items():
            name = key.lower().replace("_", "-")
            if name not in _SOURCES:
                raise UsageError(f"[tool.jaxship] in {path} has an unknown key {key!r}{suggest(name, _SOURCES)}")
            if name in table:
                raise UsageError(f"[tool.jaxship] in {path} sets {name} twice")
            table[name] = value
        return path, table
    return None, {}
