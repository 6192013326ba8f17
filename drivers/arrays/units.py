"""Parsing the units of targets and times, and converting between them."""

import math
import re
import unicodedata
from collections import Counter
from functools import lru_cache
from typing import NamedTuple


class Unit(NamedTuple):
    """A multiple `scale` of a product of base units, which `dimension` lists with their powers."""

    scale: float
    dimension: frozenset[tuple[str, int]]


LENGTH = frozenset({("m", 1)})
TIME = frozenset({("s", 1)})

# Spellings that match in any letter case, and with a plural "s" if they have over two letters.
SCALE_AND_BASE_BY_SPELLINGS = {
    "nm nanometer nanometre": (1e-9, "m"),
    "um μm micron micrometer micrometre": (1e-6, "m"),
    "mm millimeter millimetre": (1e-3, "m"),
    "cm centimeter centimetre": (1e-2, "m"),
    "dm decimeter decimetre": (0.1, "m"),
    "m meter metre": (1.0, "m"),
    "km kilometer kilometre": (1e3, "m"),
    "in inch inches": (0.0254, "m"),
    "ft foot feet": (0.3048, "m"),
    "rad radian": (1.0, "rad"),
    "mrad milliradian": (1e-3, "rad"),
    "urad μrad microradian": (1e-6, "rad"),
    "° deg degree": (math.pi / 180, "rad"),
    "arcmin": (math.pi / 180 / 60, "rad"),
    "arcsec": (math.pi / 180 / 3600, "rad"),
    "rev revolution turn": (math.tau, "rad"),
    "ns nsec nanos nanosecond": (1e-9, "s"),
    "us μs usec μsec micros microsecond": (1e-6, "s"),
    "ms msec millis millisecond": (1e-3, "s"),
    "s sec second": (1.0, "s"),
    "min minute": (60.0, "s"),
    "h hr hour": (3600.0, "s"),
    "day": (86400.0, "s"),
    "gram": (1.0, "g"),
    "kg kilogram": (1e3, "g"),
    "newton": (1.0, "N"),
    "volt": (1.0, "V"),
    "hz hertz": (1.0, "Hz"),
    "khz": (1e3, "Hz"),
    "bar": (1e5, "Pa"),
    "mbar hpa": (1e2, "Pa"),
    "ohm": (1.0, "Ω"),
    "°c degc celsius": (1.0, "°C"),  # temperatures differ by an offset, so none is converted
    "°f degf fahrenheit": (1.0, "°F"),
    "% percent": (1.0, "%"),
    "px pixel": (1.0, "px"),
    "count": (1.0, "count"),
    "db": (1.0, "dB"),
}
# Symbols take an SI prefix, and match only in this letter case: `mV` is not `MV`.
SI_SYMBOLS = ("g", "N", "Nm", "Pa", "V", "A", "Ω", "F", "T", "W", "J", "K", "Hz")
SCALE_BY_PREFIX = {
    **{"p": 1e-12, "n": 1e-9, "u": 1e-6, "μ": 1e-6, "m": 1e-3},
    **{"": 1.0, "k": 1e3, "M": 1e6, "G": 1e9},
}
EXPANSION_BY_ABBREVIATION = {"rpm": "rev/min", "dps": "deg/s", "mps": "m/s", "kph": "km/h"}
NO_UNIT_TOKENS = {"", "-", "--", "–", "—", "−", "1", "none", "n/a", "unitless", "dimensionless"}

# Matches `mm2` and `s^-1`, and captures the symbol and the power.
FACTOR_PATTERN = re.compile(r"([^\d^-]+)(?:\^?(-?[1-4]))?")
# Matches `z_mm`, `z mm` and `z/mm`. `in` and `s` are not suffixes, as they have other meanings.
NAME_SUFFIX_PATTERN = re.compile(
    r"(.+?)(?: in |, |[_ /])((?-i:nm)|[uμµmc]?m|ft|inch(?:es)?|deg(?:rees)?|rad(?:ians)?)",
    re.IGNORECASE,
)

_BY_SYMBOL = {
    prefix + symbol: (scale, symbol)
    for symbol in SI_SYMBOLS
    for prefix, scale in SCALE_BY_PREFIX.items()
}
_BY_SPELLING = {
    spelling + plural: scale_and_base
    for spellings, scale_and_base in SCALE_AND_BASE_BY_SPELLINGS.items()
    for spelling in spellings.split()
    for plural in (("", "s") if len(spelling) > 2 else ("",))
}


def strip_unit(text: str) -> str:
    """Return `text` without brackets and spaces around it, or "" if it stands for no unit."""
    unit = text.strip("()[] ")
    return "" if unit.lower() in NO_UNIT_TOKENS else unit


@lru_cache(maxsize=256)
def parse_unit(text: str) -> Unit | None:
    """Parse a unit such as `µm`, `deg/s`, `mm²` or `m s^-2`. Return None for an unknown one."""
    text = unicodedata.normalize("NFKC", text.replace("º", "°")).strip()
    text = EXPANSION_BY_ABBREVIATION.get(text.lower(), text)
    text = text.replace("−", "-").replace("**", "^").replace(" per ", "/")
    text = re.sub(r"(?:square|sq\.?) (\w+)", r"\g<1>2", text)
    scale = 1.0
    power_by_base = Counter[str]()
    for term_index, term in enumerate(text.removeprefix("1/").split("/")):
        sign = -1 if term_index or text.startswith("1/") else 1
        for factor in re.split(r"[ *·⋅]+", term.strip()):
            match = FACTOR_PATTERN.fullmatch(factor)
            entry = match and (_BY_SYMBOL.get(match[1]) or _BY_SPELLING.get(match[1].lower()))
            if not (match and entry):
                return None
            power = sign * int(match[2] or 1)
            scale *= entry[0] ** power
            power_by_base[entry[1]] += power
    return Unit(scale, frozenset(item for item in power_by_base.items() if item[1]))


def get_si_scale(text: str, dimension: frozenset[tuple[str, int]]) -> float | None:
    """Return the size of the unit `text` in base units, or None if it is not of `dimension`."""
    unit = parse_unit(text)
    return unit.scale if unit and unit.dimension == dimension else None


def compute_conversion_factor(source_text: str, destination_text: str) -> float | None:
    """Return the factor that converts values between two units, or None if there is none.

    Unknown units are equal if their spellings are, in any letter case.
    """
    source = parse_unit(source_text)
    destination = parse_unit(destination_text)
    if source and destination:
        is_convertible = source.dimension == destination.dimension
        return source.scale / destination.scale if is_convertible else None
    return 1.0 if source_text.casefold() == destination_text.casefold() else None


def round_down_to_step(value: float) -> float:
    """Return the largest number up to `value` that is 1, 2 or 5 times a power of ten."""
    decade = 10.0 ** math.floor(math.log10(value))
    return decade * max((factor for factor in (2, 5) if decade * factor <= value), default=1)


def split_unit_suffix(name: str) -> tuple[str, str]:
    """Split a name such as `z_mm` into its stem and its unit, which is "" if there is none."""
    match = NAME_SUFFIX_PATTERN.fullmatch(name)
    return (match[1], match[2]) if match else (name, "")
