"""Sums of floats without rounding, whose result therefore does not depend on the order of the terms."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

Exact = Fraction | float
"""It is a float if it is non-finite or huge, or where sums are not meant to be exact."""

_LARGEST = 2.0**900
_UNITS = 2**1074
"""Every float is a whole multiple of 1 / _UNITS."""
_DIGITS, _DIGIT_BITS = 64, 32
_MODULUS = 2 ** (_DIGITS * _DIGIT_BITS)
ENCODED_LENGTH = 1 + _DIGITS


def exact(number: Exact) -> Exact:
    """Return the number in a form that Python adds without rounding."""
    return Fraction(number) if -_LARGEST < number < _LARGEST else float(number)


def encode(number: Exact) -> list[float]:
    """Return floats whose sums over up to two million ranks are not rounded, for an ordinary all-reduce.

    The first is the number itself if it is non-finite or huge. The others are its digits, in two's complement.
    """
    number = exact(number)
    if isinstance(number, float):
        return [number] + [0.0] * _DIGITS
    units = int(number * _UNITS) % _MODULUS
    return [0.0, *np.frombuffer(units.to_bytes(_DIGITS * _DIGIT_BITS // 8, "little"), "<u4").tolist()]


def decode(sums: Sequence[float]) -> Exact:
    """Return the sum of some numbers, given the element-wise sum of their `encode` lists."""
    if sums[0]:
        return sums[0]
    units = sum(int(digit) << (_DIGIT_BITS * position) for position, digit in enumerate(sums[1:]) if digit)
    return Fraction((units + _MODULUS // 2) % _MODULUS - _MODULUS // 2, _UNITS)


def to_stored(number: Exact) -> float | str:
    """Return the number as a value that a checkpoint can store."""
    return str(number) if isinstance(number, Fraction) else number


def from_stored(stored: float | str) -> Exact:
    return Fraction(stored) if isinstance(stored, str) else stored
