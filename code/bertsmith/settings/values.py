"""Reading a value by its declared type, however its sender encoded it. Nothing is evaluated.

SageMaker hands every hyperparameter over as a string, and each SDK has its own idea of how to make one:
`False` or `false`, `['a']` or `["a"]`, `bert` or `"bert"`.
"""

import json
import math
import re

SWITCH_WORDS = {
    **dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "off", "0"], False),
}
DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}

_ITEM = re.compile(
    r"""\s*(?: "(?P<double>(?:[^"\\]|\\.)*)" | '(?P<single>(?:[^'\\]|\\.)*)' | (?P<bare>[^\s,"'][^,]*) )\s*,?""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.DOTALL)
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_SPACED_NUMBERS = re.compile(r"[\d.\s]+")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


def unwrap(value: object) -> object:
    """Remove JSON quoting: one layer from most SDKs, two from a framework estimator."""
    for _ in range(2):
        if not (isinstance(value, str) and value.startswith('"') and value.endswith('"')):
            break
        try:
            value = json.loads(value)
        except ValueError:
            break
    return value


def is_null(value: object) -> bool:
    return value is None or value in ("", "None", "null")


def read_switch(value: object) -> bool:
    try:
        return SWITCH_WORDS[str(value).strip().lower()]
    except KeyError:
        raise ValueError("must be true or false") from None


def read_number(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        raise ValueError("must be a number, such as 0.001 or 1e-3") from None
    if not math.isfinite(number):
        raise ValueError("must be a finite number")
    return number


def read_integer(value: object) -> int:
    try:
        number = read_number(value)  # a tuner sends 3 as "3.0"
    except ValueError:
        number = math.nan
    if not number.is_integer():
        raise ValueError("must be a whole number")
    return int(number)


def read_text(value: object) -> str:
    if isinstance(value, list | dict):
        raise ValueError("must be a single value")
    return str(value)


def read_choice(value: object) -> str:
    return read_text(value).strip().lower()


def read_encoding(value: object) -> str:
    try:
        "a".encode(name := read_choice(value))
    except (LookupError, ValueError):
        raise ValueError("must be an encoding that Python knows, such as utf-8 or cp1252") from None
    return name


def read_delimiter(value: object) -> str:
    text = read_text(value)
    delimiter = DELIMITER_NAMES.get(text.lower(), text)
    if len(delimiter) != 1 or delimiter in '"\\\r\n':
        raise ValueError("must be one character, such as ; or |, or the word tab")
    return delimiter


def read_names(value: object) -> tuple[str, ...]:
    """One name, or a list of them."""
    if isinstance(value, list | tuple):
        items = [read_text(item) for item in value]
    else:
        text = read_text(value)
        parsed = parse_list(text)
        if parsed is None and text.lstrip().startswith(("['", '["')):
            raise ValueError('must be a name, or a list such as ["a", "b"]')
        items = [text] if parsed is None else parsed
    if not items or len(set(items)) < len(items):
        raise ValueError("must have at least one name, and each only once")
    return tuple(items)


def read_any_names(value: object) -> tuple[str, ...]:
    """The same, where an empty list is allowed."""
    return () if value in ([], (), "[]", "()") else read_names(value)


def parse_list(text: str) -> list[str] | None:
    """The items of a list as JSON, Python, numpy or a person writes it; None if it is not a list.

    Items stay as written, so `007` is not 7. `ast.literal_eval` would not do: it also joins numpy's
    `['a' 'b']` into one item.
    """
    text = text.strip()
    if len(text) < 2 or _CLOSERS.get(text[0]) != text[-1]:
        return None
    body = text[1:-1].strip()
    if text[0] == "[" and _SPACED_NUMBERS.fullmatch(body):
        return body.split()
    items, position = [], 0
    while position < len(body):
        match = _ITEM.match(body, position)
        if match is None or match.lastgroup is None:
            return None
        item = match[match.lastgroup]
        if match.lastgroup != "bare":
            items.append(_unescape(item))
        elif text[0] == "[" and "[" not in item and "]" not in item:
            items.append(item.strip())
        else:
            return None  # "(other)" and "[a] or [b]" are names
        position = match.end()
    return items


def _unescape(text: str) -> str:
    def replace(match: re.Match[str]) -> str:
        code = match[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _CONTROLS.get(code, code)

    return whole_characters(_ESCAPE.sub(replace, text))


def whole_characters(text: str) -> str:
    """JSON writes an emoji as two surrogates. This joins them, and replaces a lone one, which libraries refuse."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
