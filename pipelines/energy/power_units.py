"""Units of power in the column names and cells of a power log."""

import re
import unicodedata

PREFIX_SCALES = {"": 1.0, "k": 1e3, "m": 1e-3, "u": 1e-6, "n": 1e-9}
PREFIX_SCALES |= {"kilo": 1e3, "milli": 1e-3, "micro": 1e-6, "nano": 1e-9}

POWER_UNIT = re.compile(rf"({'|'.join(PREFIX_SCALES)})[ -]?(?:w|watts?)", re.IGNORECASE)
# Any prefix or multiplier is part of the match, so that an unsupported one is never dropped.
WATT_EXPRESSION = re.compile(
    r"""(?<![^\s\-./:,])
    (?:x?(?:10+|\d*[.,]\d+|1e-?\d+|10\^-?\d+)\s* | (?:tenth|hundredth|thousand)[a-z\s]*?)?
    (?:(?:(?:kilo|mill?i|mi[ck]ro|nano|pico|centi|deci|mega|(?-i:[muk]))[\s-])(?:w|watts?)
      | [^\s\-./:,]*watts? | [^\s\-./:,]*[^a-z\s\-./:,][a-z]?w | [a-z]?w | db[mw])
    (?![^\s\-.:,])""",
    re.IGNORECASE | re.VERBOSE,
)
MULTIPLIER = re.compile(
    r"(?:(?<![a-z])x|[\N{MULTIPLICATION SIGN}*/])\s*(?:10+|0?[.,]0*1|1e-?\d+)(?!\d)|\b10+x\b",
    re.IGNORECASE,
)
ENERGY_UNIT = re.compile(r"(?:w|watts?)[ .-](?:h|hrs?|hours?|s|seconds?)\b", re.IGNORECASE)
OTHER_UNIT = re.compile(
    r"(?:/|\bin )\s*(\S+)$|(%|^[kmu]$|\S*\ufffd\S*|(?<!power )\b[av]$"
    r"|\b(?:[muk]?(?:wh|j|va|var)|[muk][av]|\w*(?:volt|amp|ampere|joule)s?|hp|btu|db"
    r"|voltage|raw|[kmu\u03bc]w\d+|kilo|milli|micro|nano|\u03bc)\b|power now)",
    re.IGNORECASE,
)
BRACKETS = re.compile(r"[\[({<]([^\[\](){}<>]*)[\])}>]")
QUALIFIER = re.compile(r"\b(?:avg|average|mean|rms|ac|dc|in|total)\b", re.IGNORECASE)
# "powermW" and "totalPower", but not "avgmW", where the m may be a prefix.
WORD_BOUNDARY = re.compile(
    r"[_*'\"]|(?<=W)(?=Power)|(?<=(?i:power))(?=[^\W\d])|(?<=[a-z]{2})(?!(?<=[cdkmnu])W\b)(?=[A-Z])"
)


def get_watts_per_unit(unit: str) -> float | None:
    """Return the size of `unit` in watts, or None if it is not a supported unit of power."""
    unit = unicodedata.normalize("NFKC", unit).casefold() if unit != "MW" else ""
    match = POWER_UNIT.fullmatch(unit.replace("\N{GREEK SMALL LETTER MU}", "u").strip())
    return PREFIX_SCALES[match[1]] if match else None


def resembles_power_unit(unit: str) -> bool:
    """Return whether `unit` measures power, even if it is unsupported, as cW and dBm are."""
    return bool(WATT_EXPRESSION.search(unit)) and not ENERGY_UNIT.search(unit)


def find_unit(column_name: str) -> str | None:
    """Return the unit of any quantity that `column_name` states, or None if it states none."""
    name = unicodedata.normalize("NFKC", column_name)
    bracketed = [text.strip() for text in BRACKETS.findall(name)]
    words = re.sub(r"(?i)\bdb (?=[mw]\b)", "dB", WORD_BOUNDARY.sub(" ", BRACKETS.sub(" ", name)))
    if units := list(filter(resembles_power_unit, bracketed)):
        unit = QUALIFIER.sub("", units[-1]).strip(" ,")
    elif energy := ENERGY_UNIT.search(words):
        return energy[0]
    elif (units := WATT_EXPRESSION.findall(words)) and not any(map(OTHER_UNIT.search, bracketed)):
        unit = units[-1]
    elif units and bracketed[-1].lower() in PREFIX_SCALES:
        unit = bracketed[-1] + units[-1]  # as in "Watts (milli)"
    elif bracketed:
        return bracketed[-1]
    else:
        other = OTHER_UNIT.search(words)
        return other and (other[1] or other[2])
    if multiplier := MULTIPLIER.search(name.replace(unit, " ")):
        return f"{unit} {multiplier[0]}"
    # MW is milliwatts only where the name has no lowercase letters, as in POWER_MW.
    return "mW" if unit == "MW" and name.isupper() else unit
