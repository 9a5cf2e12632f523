"""Keeping what `transform --out` finds in its place. Earlier answers were paid for, and their model may be gone."""

import filecmp
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from bertsmith.aws.s3 import S3Path, list_objects, size_of
from bertsmith.errors import UserError, names
from bertsmith.process import log


def keep_file(path: Path, successor: Path) -> None:
    if not path.is_file() or filecmp.cmp(path, successor, shallow=False):
        return
    path = path.resolve()
    aside = next(each for each in map(path.with_name, _other_names(path.name)) if not each.exists())
    path.rename(aside)
    log(f"The earlier {path.name} is now {aside}.")


def keep_object(s3: Any, path: S3Path) -> None:
    if size_of(s3, path) is None:
        return
    places = (path.parent / name for name in _other_names(path.name))
    aside = next(each for each in places if size_of(s3, each) is None)
    # A copy would otherwise get the bucket's default key.
    described = s3.head_object(Bucket=path.bucket, Key=path.key)
    encryption = {key: described[key] for key in ("ServerSideEncryption", "SSEKMSKeyId") if key in described}
    s3.copy({"Bucket": path.bucket, "Key": path.key}, aside.bucket, aside.key, ExtraArgs=encryption)
    log(f"The earlier {path.name} is now {aside}.")


def require_none(s3: Any, folder: S3Path, inputs: Iterable[str]) -> None:
    """For data that is used in place, where SageMaker itself writes a file for each of `inputs`."""
    written = {f"{name}.out" for name in inputs}
    present = (path.key.removeprefix(folder.key) for path, _ in list_objects(s3, folder))
    if taken := [name for name in present if name in written]:
        raise UserError(
            f"Already holds {names(taken, 3)}, which the job would overwrite. Choose another --out, or remove them.",
            str(folder),
        )


def _other_names(name: str) -> Iterator[str]:
    path = PurePosixPath(name)
    return (f"{path.stem}.earlier-{number}{path.suffix}" for number in count(1))
