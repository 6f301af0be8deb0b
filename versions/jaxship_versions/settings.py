"""Settings: from flags, the environment, a recipe's table and `[tool.jaxship]`. The first source wins."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

from jaxship_versions import project, serialization
from jaxship_versions.declarations import options_of
from jaxship_versions.errors import UsageError
from jaxship_versions.options import SettingOptions
from jaxship_versions.stamp import Stamp, parse_checks, parse_platforms
from jaxship_versions.targets import DEFAULT_TARGET, Target, all_targets, find_target, oldest_target

DEFAULT_PLATFORMS = ("cuda", "cpu")
JAX_VARIABLES = ("JAX_EXPORT_CALLING_CONVENTION_VERSION", "JAX_SERIALIZATION_VERSION")

# Each setting's key in [tool.jaxship], and its environment variables in order of precedence.
_VARIABLES = {
    "target": ("JAXSHIP_TARGET",),
    "serialization-version": ("JAXSHIP_SERIALIZATION_VERSION", *JAX_VARIABLES),
    "platforms": ("JAXSHIP_PLATFORMS",),
    "disabled-checks": ("JAXSHIP_DISABLED_CHECKS",),
}

T = TypeVar("T")
VersionPin: TypeAlias = int | Literal["max"]


@dataclass(frozen=True)
class Settings:
    """A target and a stamp that it accepts, with where each value came from."""

    target: Target
    stamp: Stamp
    origins: Mapping[str, str]
    """For each setting, where its value came from, in words for the user."""
    given: frozenset[str] = frozenset()
    """The settings that a flag, the environment or the project file gave. The others have their defaults."""


class _Sources:
    """Everywhere that a setting can come from. It notes where it finds each one."""

    def __init__(self, flags: SettingOptions, jax_flags: Mapping[str, int], recipe: str | None) -> None:
        self._flags = flags
        self._jax_flags = jax_flags
        found = project.find()
        self._tables = found.tables(recipe) if found else []
        self.origins = dict.fromkeys(_VARIABLES, "default")
        self.given: set[str] = set()

    def read(self, name: str, parse: Callable[[object], T]) -> T | None:
        """The parsed value from the first source that has the setting, or None if none has."""
        for origin, value in self._candidates(name):
            if value is None:
                continue
            self.origins[name] = origin
            self.given.add(name)
            try:
                return parse(value)
            except UsageError as error:
                is_a_table = any(origin == table.origin for table in self._tables)
                where = f"{name} of {origin}" if is_a_table else origin
                raise UsageError(f"{where}: {error}") from None
        return None

    def _candidates(self, name: str) -> Iterator[tuple[str, object]]:
        option = options_of(SettingOptions)[name.replace("-", "_")]
        yield option.flag, getattr(self._flags, option.name)
        for variable in _VARIABLES[name]:
            jax_flag = variable.lower()
            yield f"--{jax_flag}", self._jax_flags.get(jax_flag)
            yield variable, _variable(variable)
        for table in self._tables:
            yield table.origin, table.values.get(option.name)


def resolve(
    *,
    target: str | None = None,
    serialization_version: int | str | None = None,
    platforms: str | Sequence[str] | None = None,
    disabled_checks: str | Sequence[str] | None = None,
    jax_flags: Mapping[str, int] | None = None,
    recipe: str | None = None,
) -> Settings:
    """Resolve every setting, for the `recipe` of that name if one is given.

    `jax_flags` holds JAX's version flags that a program has set, by their names.
    """
    flags = SettingOptions(
        target=target, serialization_version=serialization_version, platforms=platforms, disabled_checks=disabled_checks
    )
    sources = _Sources(flags, jax_flags or {}, recipe)
    chosen_target, version = _target_and_version(sources)
    chosen_platforms = sources.read("platforms", lambda value: parse_platforms(_strings(value)))
    chosen_checks = sources.read("disabled-checks", lambda value: parse_checks(_strings(value)))
    stamp = Stamp(version, chosen_platforms or DEFAULT_PLATFORMS, chosen_checks or ())
    return Settings(chosen_target, stamp, sources.origins, frozenset(sources.given))


def _target_and_version(sources: _Sources) -> tuple[Target, int]:
    """The target and the serialization version. Where only one of them is given, the other follows from it."""
    origins = sources.origins
    target = sources.read("target", lambda value: find_target(str(value)))
    pin = sources.read("serialization-version", _parse_version)
    if target is None and pin is not None:
        number = pin if isinstance(pin, int) else serialization.NEWEST
        target = oldest_target(lambda candidate: number in candidate.serialization_versions)
        origins["target"] = f"the oldest that accepts version {number} from {origins['serialization-version']}"
    if target is None:
        target = find_target(DEFAULT_TARGET)
    if pin is None:
        origins["serialization-version"] = "default (the target's highest)"
    version = pin if isinstance(pin, int) else target.highest_version
    if version not in target.serialization_versions:
        accepting = [candidate.name for candidate in all_targets() if version in candidate.serialization_versions]
        raise UsageError(
            f"serialization version {version} (from {origins['serialization-version']}) is not accepted by "
            f"{target.name} (from {origins['target']}), whose highest is {target.highest_version}",
            fix=f"drop the pin, or name {accepting[0]} or newer",
        )
    return target, version


def installed_tensorflow() -> str | None:
    """The TensorFlow that the user wants models run in, in place of a fetched one."""
    return _variable("JAXSHIP_TENSORFLOW")


def cache_folder() -> str | None:
    """Where the user wants fetched runtimes kept, in place of the platform's cache folder."""
    return _variable("JAXSHIP_CACHE")


def make_environment_safe_for_jax() -> None:
    """Drop JAX's version variables if they are blank, and refuse any other value that would crash its import."""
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


def _parse_version(value: object) -> VersionPin:
    text = str(value).strip().lower()
    if text == "max":
        return "max"
    digits = text.removeprefix("v").lstrip("0")
    for version in serialization.VERSIONS:
        if digits == str(version.number):
            return version.number
    raise UsageError(
        f"serialization version {value!r} is not one of {serialization.OLDEST} to {serialization.NEWEST}, or max"
    )


def _strings(value: object) -> list[str]:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list | tuple | set | frozenset) or not all(isinstance(item, str) for item in value):
        raise UsageError(f"expected a list of names, got {value!r}")
    return list(value)
