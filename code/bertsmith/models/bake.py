"""Copying hub models into the image: `python -m bertsmith.models.bake FOLDER [NAME ...]`."""

import shutil
import sys
from pathlib import Path

from bertsmith.faults import UserError
from bertsmith.models.hub import fetch_weights
from bertsmith.models.source import baked_name


def bake(folder: Path, models: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in models:
        shutil.copytree(fetch_weights(name), folder / baked_name(name), dirs_exist_ok=True)


if __name__ == "__main__":
    try:
        bake(Path(sys.argv[1]), " ".join(sys.argv[2:]).replace(",", " ").split())
    except UserError as error:
        sys.exit(str(error))
