"""Respells the bounds of a number, so that llguidance lets every number within them end.

Its regex for a range lets a model begin some valid numbers and then forbids their end. A model that
has written 0.50 would have to go on to another value, such as 0.501. This happens to:

- a fraction that ends in a zero, next to an exclusive bound that is whole, or just below zero;
- the first digits of the outer bound, such as 99.9 under a maximum of 99.99.

It also divides bounds by `multipleOf` in binary, and so may find no multiple in a narrow range.
And under a factor such as 0.25 it takes 62.50, but not 62.5.
"""

import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_TINY = 1e-15
_LOW, _HIGH = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")


def respell(number: dict[str, Any]) -> list[Any]:
    """Change the bounds in `number`, and return the schemas that must apply beside it."""
    low = max(number.get(key, -math.inf) for key in _LOW)
    high = min(number.get(key, math.inf) for key in _HIGH)
    if (low, high) == (-math.inf, math.inf):
        return []
    if multiples := _few_multiples(number, low, high):
        for key in (*_LOW, *_HIGH, "multipleOf"):
            number.pop(key, None)
        return [{"anyOf": [*map(_only, multiples)]}]
    for bound, (inclusive, exclusive), sign in ((low, _LOW, 1), (high, _HIGH, -1)):
        is_inner = number.get(exclusive) == bound and 0 <= sign * bound < 1e5
        if is_inner and bound == int(bound) and high - low > 0.01:
            del number[exclusive]
            number[inclusive] = round(bound + sign * 1e-9, 9) if bound else sign * _TINY
    starts = [*(_starts(high) if high > 0 else ()), *(_starts(low) if low < 0 else ())]
    if not starts and not low < 0 <= high:
        return []
    halves = [{"minimum": 0}, {"maximum": -_TINY}]
    return [{"anyOf": [*halves, *map(_only, starts)]}]


def split_factor(number: dict[str, Any], compiles: Callable[[dict[str, Any]], bool]) -> list[Any]:
    """Take `multipleOf` out of `number`, and return the schemas that must apply in its place.

    They offer a factor for each count of decimal places. Beside 0.25 that adds 0.5, to allow 62.5.
    """
    factor = Fraction(str(number.get("multipleOf", 1)))
    places = next(count for count in range(20) if 10**count % factor.denominator == 0)
    digits = int(factor * 10**places)
    if places < 2 or math.gcd(digits, 10) == 1 or 10 % digits == 0:
        return []  # llguidance takes every length of these.
    steps = dict.fromkeys(math.lcm(digits, 10**zeros) / 10**places for zeros in range(places))
    own, *others = ({"multipleOf": step} for step in steps)
    del number["multipleOf"]
    return [{"anyOf": [own, *filter(compiles, others)]}]


def _only(value: float) -> dict[str, float]:
    return {"minimum": value, "maximum": value}


def _few_multiples(number: dict[str, Any], low: float, high: float) -> list[float]:
    """All multiples of a fraction in the range, if there is just one or rounding loses both.

    Other ranges are not listed, since a listed value has only one spelling. With 1 and 1.5 listed,
    a model that has begun to write 1.0 would be led on to 1.5.
    """
    factor = Fraction(str(number.get("multipleOf", 1)))
    if factor.denominator == 1 or math.isinf(high - low):
        return []
    least, most = (Fraction(str(bound)) / factor for bound in (low, high))
    first = math.floor(least) + 1 if number.get(_LOW[1]) == low else math.ceil(least)
    last = math.ceil(most) - 1 if number.get(_HIGH[1]) == high else math.floor(most)
    is_lost = last - first == 1 and math.ceil(low / float(factor)) > high / float(factor)
    exact = [n * factor for n in range(first, last + 1)] if is_lost or first == last else []
    return [float(one) for one in exact if Fraction(str(float(one))) == one]


def _starts(bound: float) -> list[float]:
    """The numbers that a bound's digits spell before its last one."""
    whole, _, fraction = f"{Decimal(str(bound)):f}".partition(".")
    return sorted({float(f"{whole}.{fraction[:end]}") for end in range(1, min(len(fraction), 16))})
