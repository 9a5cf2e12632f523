"""How `--help` and docs/reference.md describe and group the settings."""

import json
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from bertsmith.settings.schema import COMMON_KEYS, GROUP_STARTS, Settings


def describe(field: FieldInfo) -> str:
    sentences = [" ".join((field.description or "").split())]
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if len(choices) > 1:
        sentences.append("One of " + ", ".join(f"`{choice}`" for choice in choices) + ".")
    if field.default not in (None, ()) and "Default: " not in sentences[0]:
        default = field.default[0] if isinstance(field.default, tuple) else field.default
        sentences.append(f"Default: `{default if isinstance(default, str) else json.dumps(default)}`.")
    return " ".join(sentences)


def groups() -> dict[str, list[str]]:
    """Every setting once, under its heading."""
    grouped = {"common settings": list(COMMON_KEYS)}
    title = ""
    for key in Settings.model_fields:
        title = GROUP_STARTS.get(key, title)
        if key not in COMMON_KEYS:
            grouped.setdefault(title, []).append(key)
    return grouped
