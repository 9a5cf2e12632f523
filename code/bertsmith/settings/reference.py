"""What `make docs` derives from the schema: docs/settings.md, and the types of the Python functions' arguments."""

import json
import sys
from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from bertsmith.settings.schema import COMMON_KEYS, EVALUATE_KEYS, GROUP_STARTS, Settings

INTRODUCTION = """\
# Settings

<!-- Generated from code/bertsmith/settings/schema.py by `make docs`. -->

You can give a setting in three places. These all set the same thing:

| Place | Example |
| --- | --- |
| `training_config.json`, in the data folder or its `config/` | `{"max_seq_length": 128}` |
| A SageMaker job's hyperparameters | `hyperparameters={"max_seq_length": 128}` |
| A flag | `--max-seq-length 128` |

A flag wins over a hyperparameter, and a hyperparameter wins over the file. The log starts with each value and
where it came from. In [Python](python.md), an argument such as `max_seq_length=128` takes the place of a flag.

SageMaker passes every hyperparameter as a string, so each value is parsed according to its setting's type. It is
never evaluated as code. JSON quotes around a value make no difference.

| Type | Accepted values |
| --- | --- |
| True or false | `true`, `yes`, `on`, `1` and `false`, `no`, `off`, `0`, in any letter case |
| Columns | `label`, `["a", "b"]` or `['a', 'b']` |
| Any | `None`, `null` or an empty string selects the default. For `lr_schedule`, it selects `none` |

A flag for columns may be repeated, as in `--text-col title --text-col body`. For other flags the last one wins.

An unknown flag or Python argument is an error. In the file or the hyperparameters, an unknown key is an error if it
looks like a misspelling or is another trainer's name for one of our settings, such as `learning_rate`. Any other gets
a warning there. SageMaker's own keys are ignored.

Below, an *update* is one optimizer step, and a *replica* is one training process, usually one per GPU.
"""

TYPED_INTRODUCTION = '''\
"""The settings as keyword arguments, for type checkers. Generated from schema.py by `make docs`."""

import os
from collections.abc import Sequence
from typing import Literal, TypedDict

Text = str | os.PathLike[str]
Columns = str | int | Sequence[str | int]
'''


def describe(field: FieldInfo) -> str:
    sentences = [" ".join((field.description or "").split())]
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if len(choices) > 1:
        sentences.append("One of " + ", ".join(f"`{choice}`" for choice in choices) + ".")
    if field.default not in (None, ()):
        default = field.default[0] if isinstance(field.default, tuple) else field.default
        sentences.append(f"Default: `{default if isinstance(default, str) else json.dumps(default)}`.")
    return " ".join(sentences)


def groups() -> dict[str, list[str]]:
    """Every setting once, under its heading."""
    grouped, title = {"common settings": list(COMMON_KEYS)}, ""
    for key in Settings.model_fields:
        title = GROUP_STARTS.get(key, title)
        grouped.setdefault(title, []).extend([] if key in COMMON_KEYS else [key])
    return grouped


def page() -> str:
    lines = [INTRODUCTION]
    for title, keys in groups().items():
        rows = (f"| `{key}` | {describe(Settings.model_fields[key])} |" for key in keys)
        lines += [f"## {title.capitalize()}", "", "| Setting | Meaning |", "| --- | --- |", *rows, ""]
    return "\n".join(lines)


def typed_module() -> str:
    def typed_dict(name: str, base: str, keys: Iterable[str]) -> str:
        lines = (f"    {key}: {_argument_type(Settings.model_fields[key].annotation)} | None\n" for key in keys)
        return f"\n\nclass {name}({base}, total=False):\n{''.join(lines)}"

    others = (key for key in Settings.model_fields if key not in EVALUATE_KEYS)
    evaluate = typed_dict("EvaluateSettings", "TypedDict", EVALUATE_KEYS)
    return TYPED_INTRODUCTION + evaluate + typed_dict("TrainSettings", "EvaluateSettings", others)


def _argument_type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        return _argument_type(next(each for each in arguments if each is not NoneType))
    if origin is Literal:
        return f"Literal{json.dumps(arguments)}"
    return "Columns" if origin is tuple else "Text" if annotation is str else str(annotation.__name__)


if __name__ == "__main__":
    print(typed_module() if sys.argv[1:] == ["typed"] else page(), end="")
