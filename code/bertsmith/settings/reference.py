"""The reference page, from the schema: `python -m bertsmith.settings.reference > docs/settings.md`."""

import json
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from bertsmith.settings.schema import Settings

INTRODUCTION = """\
# Settings

<!-- Generated from code/bertsmith/settings/schema.py by `make docs`. -->

Any setting may stand in `config/training_config.json` in the data folder, in the job's hyperparameters, or
in a flag (`max_seq_length` is `--max-seq-length 128`). The later of these wins, and the log opens with each
value and where it came from.

A value is read by its setting's type and never evaluated:

| Type | Accepted, with or without JSON quotes around it |
| --- | --- |
| Switch | `true`, `yes`, `on`, `1` and `false`, `no`, `off`, `0`, in any letter case |
| Columns | `label`, `["a", "b"]` or `['a', 'b']` |
| Any | `None`, `null` or an empty string means the default (for `lr_schedule`, it means `none`) |

An unknown key that is close to a known one, or is another trainer's name for it (`learning_rate`), is an
error that suggests ours. Any other is a warning. SageMaker's own keys are passed over.

| Setting | Meaning |
| --- | --- |
"""


def describe(field: FieldInfo) -> str:
    sentences = [" ".join((field.description or "").split())]
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if len(choices) > 1:
        sentences.append("One of " + ", ".join(f"`{choice}`" for choice in choices) + ".")
    if field.default not in (None, ()):
        default = field.default[0] if isinstance(field.default, tuple) else field.default
        sentences.append(f"Default: `{default if isinstance(default, str) else json.dumps(default)}`.")
    return " ".join(sentences)


def page() -> str:
    rows = (f"| `{key}` | {describe(field)} |\n" for key, field in Settings.model_fields.items())
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    print(page(), end="")
