"""A tokenizer's regular expressions, in RE2's syntax.

Only constructs that mean the same in both are taken. Whatever stands for one character, such as `\\p{L}`, is spelled
out as the characters that the library matches with it, since each engine has its own Unicode tables.
"""

import functools
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxship.formats.tokenizer.library import Part
from jaxship.text import characters
from jaxship.text.characters import Unsupported, any_of, literal

_ESCAPE = r"\\[pPx]\{\w+\}|\\x[0-7][0-9A-Fa-f]|\\u[0-9A-Fa-f]{4}|\\[sSdDwWrntfv]|\\[^A-Za-z0-9<>]"
_ATOM = re.compile(rf"\[\^?(?:{_ESCAPE}|[^\\\[\]])+\]|{_ESCAPE}|[^\\\[\]()*+?{{}}|^$]")
_REPEAT = re.compile(r"[*+?]\??|\{(?P<least>\d{1,3})(?:,\d{0,3}\}\??|\})")
_GROUP = re.compile(r"\((?:\?(?P<ignores_case>i)?:|(?!\?))")
# RE2 cannot look ahead. These are the usual ends of a pattern, and the only use of a lookahead that is taken.
_SPACES_BUT_THE_LAST = r"|\s+(?!\S)|\s+"
_LINE_ENDS = (r"|\s*[\r\n]+", r"|\s*[\r\n]")
_VISIBLE_ASCII = frozenset(map(chr, range(ord(" ") + 1, 128)))
_ESCAPED = {"\r": r"\r", "\n": r"\n"}
# Letters that some one character equals when case is ignored, in the library's older engine.
_LIGATURE = re.compile("ss|st|ff|fi|fl", re.IGNORECASE)


class Pattern(NamedTuple):
    """What a part looks for."""

    re2: str
    matches_everything: bool = False
    """Whether a match starts at every character, so that nothing lies between the matches."""
    last_space: str | None = None
    """A pattern between whose two groups the text must be cut beforehand, in place of a lookahead."""
    stops_before_spaces: bool = False
    """Whether no match can reach from a visible ASCII character over a space."""
    matches_a_space: bool = False
    """Whether a match starts at every space that no other match has taken."""


def pattern_of(part: Part) -> Pattern:
    """The string or regular expression of a `Split` or a `Replace`."""
    text = part["pattern"].get("String")
    if text:
        return Pattern(literal(text))
    regex = part["pattern"].get("Regex", {})
    try:
        return _translated(regex.get("pattern", ""), regex.get("syntax"), may_look_ahead=part["type"] == "Split")
    except _Inexact:
        raise Unsupported(f"{part['type']} with the pattern {regex.get('pattern', '')!r}") from None


class _Inexact(Exception):
    """A pattern has a construct that RE2 lacks, or reads in another way."""


@functools.lru_cache(32)
def _translated(source: str, syntax: str | None, may_look_ahead: bool) -> Pattern:
    # Some files have the line ends themselves where others have their escapes.
    source = re.sub(r"(?s)\\.|[\r\n]", lambda found: _ESCAPED.get(found[0], found[0]), source)
    if not (may_look_ahead and source.endswith(_SPACES_BUT_THE_LAST)):
        return _without_lookahead(source, syntax)

    # The lookahead leaves the last space of a run for what follows. A cut there does the same, provided that no
    # earlier choice could take both of the last two spaces. Line ends that have a choice of their own do not count.
    earlier = source.removesuffix(_SPACES_BUT_THE_LAST)
    spaces = characters.matching(r"\s", syntax)
    pattern = _without_lookahead(earlier + r"|\s+", syntax)
    plain_spaces = spaces
    if earlier.endswith(_LINE_ENDS):
        earlier = earlier.rpartition("|")[0]
        plain_spaces = spaces - {"\r", "\n"}
    if _Parser(earlier, syntax, plain_spaces, plain_spaces).whole().crosses_gap:
        raise _Inexact
    space = any_of(plain_spaces)
    return pattern._replace(last_space=f"({space})({space}{any_of(spaces, negated=True)})")


def _without_lookahead(source: str, syntax: str | None) -> Pattern:
    whole = _Parser(source, syntax, _VISIBLE_ASCII, frozenset(" ")).whole()
    return Pattern(whole.re2, whole.alone == _everything(), None, not whole.crosses_gap, " " in whole.alone)


@functools.cache
def _everything() -> frozenset[str]:
    return frozenset(characters.every())


@dataclass(frozen=True)
class _Expression:
    """A part of a pattern, with what is known of its matches.

    A *gap* is a place between two characters where the text might be cut. The parser is told which those are.
    """

    re2: str = ""
    can_be_empty: bool = True
    alone: frozenset[str] = frozenset()
    """The characters that are a match by themselves, wherever they stand."""
    starts_after_gap: bool = False
    ends_before_gap: bool = False
    crosses_gap: bool = False
    """Whether a match could be changed by a cut at a gap."""

    def then(self, other: "_Expression") -> "_Expression":
        alone: frozenset[str] = frozenset()
        if other.can_be_empty:
            alone |= self.alone
        if self.can_be_empty:
            alone |= other.alone
        return _Expression(
            re2=self.re2 + other.re2,
            can_be_empty=self.can_be_empty and other.can_be_empty,
            alone=alone,
            starts_after_gap=self.starts_after_gap or (self.can_be_empty and other.starts_after_gap),
            ends_before_gap=other.ends_before_gap or (other.can_be_empty and self.ends_before_gap),
            crosses_gap=self.crosses_gap or other.crosses_gap or (self.ends_before_gap and other.starts_after_gap),
        )

    def otherwise(self, other: "_Expression") -> "_Expression":
        return _Expression(
            re2=f"{self.re2}|{other.re2}",
            can_be_empty=self.can_be_empty or other.can_be_empty,
            alone=self.alone | other.alone,
            starts_after_gap=self.starts_after_gap or other.starts_after_gap,
            ends_before_gap=self.ends_before_gap or other.ends_before_gap,
            crosses_gap=self.crosses_gap or other.crosses_gap,
        )

    def repeated(self, repeat: re.Match[str]) -> "_Expression":
        if self.can_be_empty:  # Engines differ on when to stop repeating that.
            raise _Inexact
        sign = repeat[0][0]
        least = 1 if sign == "+" else int(repeat["least"] or 0)
        meets_itself = sign != "?" and self.ends_before_gap and self.starts_after_gap
        return replace(
            self,
            re2=self.re2 + repeat[0],
            can_be_empty=least == 0,
            alone=self.alone if least == 1 or sign != "{" else frozenset(),
            crosses_gap=self.crosses_gap or meets_itself,
        )


class _Parser:
    """Reads a pattern from left to right. A gap lies between a character of `before_gap` and one of `after_gap`."""

    def __init__(self, source: str, syntax: str | None, before_gap: frozenset[str], after_gap: frozenset[str]) -> None:
        self._rest = source
        self._syntax = syntax
        self._before_gap = before_gap
        self._after_gap = after_gap

    def whole(self) -> _Expression:
        found = self._choices(ignores_case=False)
        if self._rest or found.can_be_empty:
            raise _Inexact
        return found

    def _take(self, expected: str | re.Pattern[str]) -> re.Match[str] | None:
        found = re.match(expected, self._rest)
        if found:
            self._rest = self._rest[found.end() :]
        return found

    def _choices(self, ignores_case: bool) -> _Expression:
        found = self._sequence(ignores_case)
        while self._take(r"\|"):
            found = found.otherwise(self._sequence(ignores_case))
        return found

    def _sequence(self, ignores_case: bool) -> _Expression:
        found = _Expression()
        while self._rest and self._rest[0] not in "|)":
            if not found.can_be_empty and self._take(r"\$"):
                end = "(?m:$)" if characters.matches("a$", self._syntax, "a\nb") else r"\z"
                found = replace(found, re2=found.re2 + end, alone=frozenset(), crosses_gap=True)
                continue
            item = self._item(ignores_case)
            repeat = self._take(_REPEAT)
            found = found.then(item.repeated(repeat) if repeat else item)
        return found

    def _item(self, ignores_case: bool) -> _Expression:
        group = self._take(_GROUP)
        if group:
            inner = self._choices(ignores_case or bool(group["ignores_case"]))
            if not self._take(r"\)"):
                raise _Inexact
            return replace(inner, re2=f"(?:{inner.re2})")

        if ignores_case and _LIGATURE.match(self._rest):
            raise _Inexact
        atom = self._take(_ATOM)
        if not atom or (ignores_case and not atom[0].isascii()):
            raise _Inexact
        matched = characters.matching(f"(?i:{atom[0]})" if ignores_case else atom[0], self._syntax)
        if ignores_case and "\u00df" in matched:  # A class with a sharp s may match "ss" too.
            raise _Inexact
        return _Expression(
            re2=any_of(matched),
            can_be_empty=False,
            alone=matched,
            starts_after_gap=not matched.isdisjoint(self._after_gap),
            ends_before_gap=not matched.isdisjoint(self._before_gap),
        )
