"""Numbers within bounds, as terms. Digits are limited, because a small model can write them without end."""

from decimal import Decimal

from ..language.terms import (
    EMPTY,
    NOTHING,
    Multiple,
    Term,
    alt,
    both,
    chars,
    make,
    negation,
    one_of,
    optional,
    repeat,
    seq,
    text,
)
from .merged import Bound

MAX_DIGITS = 20
"""The most digits on each side of the decimal point, unless a bound itself has more."""

_DIGIT = one_of("0123456789")
_NONZERO = one_of("123456789")
_ANY_FRACTION = optional(seq(text("."), repeat(_DIGIT)))
_EXPONENT = optional(seq(one_of("eE"), optional(one_of("+-")), repeat(_DIGIT, 1, 2)))
_SMALL, _LARGE = range(5, 100), range(16, 100)
_ZERO = Bound(Decimal(0), exclusive=False)


def number_term(low: Bound | None, high: Bound | None, *, whole: bool, exponent: bool, limited: bool = True) -> Term:
    """`whole` allows only integers, `exponent` also allows scientific notation, and `limited` applies `MAX_DIGITS`."""
    if low is None and high is None:
        return seq(optional(text("-")), _magnitudes(_ZERO, None, whole, exponent, limited))
    positive = _magnitudes(max(low or _ZERO, _ZERO), high, whole, exponent, limited)
    below_zero = max(_mirrored(high) or _ZERO, Bound(Decimal(0), exclusive=True))
    return alt(positive, seq(text("-"), _magnitudes(below_zero, _mirrored(low), whole, exponent, limited)))


def multiples_of(step: Decimal) -> Term:
    """The multiples of `step`. Intersect the result with a `number_term` that has no exponent."""
    scale = max(0, -int(step.normalize().as_tuple().exponent))
    return seq(optional(text("-")), make(Multiple, int(step.scaleb(scale)), scale, 0, False))


def decimal_forms(value: Decimal) -> Term:
    whole, fraction = _digits(value)
    sign = text("-") if value < 0 else optional(text("-")) if value == 0 else EMPTY
    zeros = repeat(text("0"))
    return seq(sign, text(whole), seq(text("." + fraction), zeros) if fraction else optional(seq(text("."), zeros)))


def _mirrored(bound: Bound | None) -> Bound | None:
    return bound and Bound(bound.value.copy_negate(), bound.exclusive)


def _magnitudes(low: Bound, high: Bound | None, whole: bool, exponent: bool, limited: bool) -> Term:
    if high and (high.value < low.value or (high.value == low.value and (low.exclusive or high.exclusive))):
        return NOTHING
    before, after = (max(MAX_DIGITS, len(digits) + 1) for digits in _digits(low.value))
    plain = alt(text("0"), seq(_NONZERO, repeat(_DIGIT, 0, before - 1 if limited else None)))
    if not whole:
        plain = seq(plain, optional(seq(text("."), repeat(_DIGIT, 1, after if limited else None))))
    scientific = _scientific(low, high) if exponent and not whole else NOTHING
    is_capped = high is not None
    if limited and high and high.value >= 10**before:
        high = None  # The limit on digits is the tighter one.
    if low == _ZERO and high is None:
        return alt(plain, scientific) if is_capped else seq(plain, _EXPONENT if exponent and not whole else EMPTY)
    at_least = [] if low == _ZERO else [_above(low)]
    at_most = [] if high is None else [negation(_above(Bound(high.value, not high.exclusive)))]
    return alt(both(plain, *at_least, *at_most), scientific)


def _scientific(low: Bound, high: Bound | None) -> Term:
    """Numbers such as 2.5e-07, for those very small or large powers of ten whose numbers all lie within the bounds."""

    def fits(power: int) -> bool:
        least, beyond = Decimal(1).scaleb(power), Decimal(1).scaleb(power + 1)
        return Bound(least, exclusive=False) >= low and (high is None or beyond <= high.value)

    small, large = ([power for power in powers if fits(sign * power)] for sign, powers in ((-1, _SMALL), (1, _LARGE)))
    powers = alt(seq(text("-"), _two_digits(small)), seq(optional(text("+")), _two_digits(large)))
    return seq(_NONZERO, optional(seq(text("."), repeat(_DIGIT, 1, MAX_DIGITS))), one_of("eE"), powers)


def _two_digits(values: list[int]) -> Term:
    """Match these exponents, with or without a leading zero."""
    units = {tens: one_of("".join(str(each % 10) for each in values if each // 10 == tens)) for tens in range(10)}
    return alt(units[0], *(seq(text(str(tens)), last) for tens, last in units.items()))


def _digits(value: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    return whole, fraction.rstrip("0")


def _above(bound: Bound) -> Term:
    """The unsigned decimals that meet a lower bound. The caller must check separately that they are well-formed."""
    whole, fraction = _digits(bound.value)
    digits = repeat(_DIGIT)
    options = [seq(repeat(_DIGIT, len(whole) + 1), _ANY_FRACTION)]
    for at, digit in enumerate(whole):
        rest = len(whole) - at - 1
        options.append(seq(text(whole[:at]), _greater(digit), repeat(_DIGIT, rest, rest), _ANY_FRACTION))
    options += (seq(text(f"{whole}.{fraction[:at]}"), _greater(digit), digits) for at, digit in enumerate(fraction))
    options.append(seq(text(f"{whole}.{fraction}"), digits, _NONZERO, digits))
    return alt(*options, NOTHING if bound.exclusive else decimal_forms(bound.value))


def _greater(digit: str) -> Term:
    return NOTHING if digit == "9" else chars([(ord(digit) + 1, ord("9"))])
