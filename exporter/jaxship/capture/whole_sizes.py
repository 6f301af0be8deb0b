"""Advice for a line that computes a size in floats, as `int(h * .5)` does. In integers, the size stays symbolic."""

import ast
import linecache
import re
from fractions import Fraction

from jaxship.core.user_code import Line

_CALL = re.compile(r"\b(?:(?:math|np|numpy|jnp)\.)?(int|floor|ceil|round)\(")
_MAX_DENOMINATOR = 100_000


def advice(line: Line | None) -> str | None:
    """What to write in place of the first such computation on a line of the user's, if it has one."""
    if line is None:
        return None
    text = linecache.getline(*line)
    for match in _CALL.finditer(text):
        call = _call_at(text[match.start() :])
        whole = None if call is None or len(call.args) != 1 else _in_integers(match[1], call.args[0])
        if call and whole:
            return f"write {whole} for {ast.unparse(call)}, since only integer arithmetic keeps a size symbolic"
    return None


def _call_at(text: str) -> ast.Call | None:
    """The call that a text starts with."""
    for closing in re.finditer(r"\)", text):
        try:
            parsed = ast.parse(text[: closing.end()], mode="eval").body
        except SyntaxError:
            continue
        return parsed if isinstance(parsed, ast.Call) else None
    return None


def _in_integers(rounding: str, argument: ast.expr) -> str | None:
    """A rounded product or quotient, with `//`."""
    match argument:
        case ast.BinOp(size, ast.Mult(), ast.Constant(float(factor))) | ast.BinOp(
            ast.Constant(float(factor)), ast.Mult(), size
        ):
            ratio = Fraction(factor).limit_denominator(_MAX_DENOMINATOR)
        case ast.BinOp(size, ast.Div(), ast.Constant(float(factor) | int(factor))) if factor:
            ratio = 1 / Fraction(factor).limit_denominator(_MAX_DENOMINATOR)
        case ast.BinOp(size, ast.Div(), divisor) if rounding != "round":
            return _rounded(rounding, _operand(size), _operand(divisor))
        case _:
            return None
    scaled = _operand(size) if ratio.numerator == 1 else f"{_operand(size)} * {ratio.numerator}"
    if ratio.denominator == 1:
        return scaled
    if rounding == "round":
        return f"({scaled} + {ratio.denominator // 2}) // {ratio.denominator}, which rounds halves up,"
    return _rounded(rounding, scaled, str(ratio.denominator))


def _rounded(rounding: str, dividend: str, divisor: str) -> str:
    if rounding == "ceil":
        return f"-(-{dividend} // {divisor})"
    return f"{dividend} // {divisor}"


def _operand(node: ast.expr) -> str:
    text = ast.unparse(node)
    return f"({text})" if isinstance(node, ast.BinOp | ast.IfExp) else text
