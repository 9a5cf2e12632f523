"""Downloading from the Hugging Face Hub, and failing quickly when it cannot be reached.

`python -m bertsmith.models.hub FOLDER [NAME ...]` copies models into the image.
"""

import shutil
import sys
import threading
from functools import cache
from pathlib import Path

from huggingface_hub import constants, get_session, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from bertsmith.errors import Fault, UserError, first_line, quote

PATIENCE_SECONDS = 5
DESCRIPTION_FILES = ["*.json", "*vocab*.txt", "merges.txt", "*.model", "*.spm", "*.codes", "*.tokenizer"]
DESCRIPTION_FILES += ["*_Dense/*.safetensors", "*_Dense/*.bin"]  # they are small, and `check` looks for them
WEIGHT_FILES = (["model.safetensors", "model-*.safetensors"], ["pytorch_model*.bin"])  # by preference

HOW_TO_SUPPLY = (
    "To supply a model without the hub: pass it as the `model` channel (model_uri in the SDK), put it under "
    "finetuned/ in the data folder and set finetuned_model, set model_name to a folder, or bake it into the "
    "image with `make image MODELS=...`."
)
UNREACHABLE = f"is not here, and the hub cannot be reached. {HOW_TO_SUPPLY}"


class UnreachableFault(Fault):
    """It may hold only for this machine."""


class Unreachable(UserError):
    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.fault = UnreachableFault(message)


def fetch_config(name: str) -> Path:
    try:
        cached = try_to_load_from_cache(name, "config.json")
    except HFValidationError:
        cached = None
    return Path(cached) if isinstance(cached, str) else _snapshot(name, ["config.json"]) / "config.json"


def fetch_description(name: str) -> Path:
    """The folder with the config and the tokenizer."""
    folder = _snapshot(name, DESCRIPTION_FILES)
    if not _hub_answers() and [path.name for path in folder.iterdir()] == ["config.json"]:
        raise Unreachable(f"The model {quote(name)} {UNREACHABLE}")
    return folder


def go_offline() -> None:
    constants.HF_HUB_OFFLINE = True


def fetch_weights(name: str) -> Path:
    for patterns in WEIGHT_FILES:
        folder = _snapshot(name, DESCRIPTION_FILES + patterns)
        if any(any(folder.glob(pattern)) for pattern in patterns):
            return folder
    raise UserError(f"Found no PyTorch weights for the model {quote(name)}. {HOW_TO_SUPPLY}")


def _snapshot(name: str, patterns: list[str]) -> Path:
    """Of the subfolders, only sentence-transformers' modules are fetched, such as 1_Pooling and 2_Dense."""
    try:
        if _hub_answers():
            return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["[!1-9]*/*"]))
        cached = try_to_load_from_cache(name, "config.json")
    except Exception as error:  # the hub's client has an error type for each way of saying no
        raise UserError(
            f"The model {quote(name)} is not a local folder, and the hub did not provide it ({first_line(error)}). "
            f"Check model_name; a private model needs HF_TOKEN. {HOW_TO_SUPPLY}"
        ) from None
    if not isinstance(cached, str):
        raise Unreachable(f"The model {quote(name)} {UNREACHABLE}")
    return Path(cached).parent


@cache
def _hub_answers() -> bool:
    """The client would retry for minutes, and no timeout covers a name lookup; hence the thread."""
    if constants.HF_HUB_OFFLINE:
        return False
    answered = threading.Event()

    def ping() -> None:
        try:
            get_session().head(constants.ENDPOINT, timeout=PATIENCE_SECONDS, follow_redirects=False)
        except Exception:
            return
        answered.set()

    thread = threading.Thread(target=ping, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    return answered.is_set()


def baked_name(name: str) -> str:
    return name.replace("/", ":")


def bake(folder: Path, models: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in models:
        shutil.copytree(fetch_weights(name), folder / baked_name(name), dirs_exist_ok=True)


if __name__ == "__main__":
    try:
        bake(Path(sys.argv[1]), " ".join(sys.argv[2:]).replace(",", " ").split())
    except UserError as error:
        sys.exit(str(error))
