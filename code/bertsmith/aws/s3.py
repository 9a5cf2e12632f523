"""Naming places in S3, and moving files to and from them."""

import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager

from bertsmith.aws.clients import if_found
from bertsmith.errors import UserError, plural, quote
from bertsmith.files import scratch_folder
from bertsmith.meter import metered, show_size
from bertsmith.models.archives import unpack
from bertsmith.process import log

_PLACE = re.compile(r"(?:s3://)?([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:/(.*))?")


@dataclass(frozen=True)
class S3Path:
    bucket: str
    key: str

    @classmethod
    def parse(cls, text: str, title: str = "The path") -> "S3Path":
        match = _PLACE.fullmatch(text)
        if not match:
            raise UserError(f"{title} is {quote(text)}, but must be a bucket's name, or s3://name/prefix.")
        return cls(match[1], match[2] or "")

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(self.bucket, f"{self.key.rstrip('/')}/{name}" if self.key else name)

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    @property
    def name(self) -> str:
        return self.key.rstrip("/").rpartition("/")[2]

    @property
    def parent(self) -> "S3Path":
        return S3Path(self.bucket, self.key.rstrip("/").rpartition("/")[0])


def is_s3(place: object) -> bool:
    return isinstance(place, str) and place.startswith("s3://")


def home(bucket: str | None) -> S3Path:
    """Under it, each job and each model has a folder of its own name."""
    if not bucket:
        raise UserError("There are files to upload, so give --bucket. Or give --stack, as docs/sagemaker.md shows.")
    given = S3Path.parse(bucket, "--bucket")
    return S3Path(given.bucket, given.key.strip("/") or "bertsmith")


def list_objects(s3: Any, prefix: S3Path) -> Iterator[tuple[S3Path, int]]:
    """With their sizes."""
    for page in s3.get_paginator("list_objects_v2").paginate(Bucket=prefix.bucket, Prefix=prefix.key):
        yield from ((S3Path(prefix.bucket, each["Key"]), each["Size"]) for each in page.get("Contents", ()))


def size_of(s3: Any, path: S3Path) -> int | None:
    """None where there is no such object."""
    found = if_found(s3.head_object, Bucket=path.bucket, Key=path.key) if path.key else None
    return found["ContentLength"] if found else None


def upload(s3: Any, files: Mapping[str, Path], folder: S3Path, kms_key: str | None) -> None:
    size = sum(path.stat().st_size for path in files.values())
    log(f"Uploading {plural(len(files), 'file')}, {show_size(size)}, to {folder / ''}")
    with (
        metered("Uploading", size, "B", sys.stdout.isatty()) as meter,
        create_transfer_manager(s3, TransferConfig()) as manager,
    ):
        watchers = [ProgressCallbackInvoker(meter.advance)]
        transfers = [
            manager.upload(str(path), folder.bucket, (folder / name).key, _encryption(kms_key), watchers)
            for name, path in files.items()
        ]
        for transfer in transfers:
            transfer.result()


def try_upload(s3: Any, path: S3Path, kms_key: str | None) -> None:
    """Begins one and gives it up, which needs the same rights and writes nothing."""
    begun = s3.create_multipart_upload(Bucket=path.bucket, Key=path.key, **_encryption(kms_key))
    s3.abort_multipart_upload(Bucket=path.bucket, Key=path.key, UploadId=begun["UploadId"])


def _encryption(kms_key: str | None) -> dict[str, str]:
    return {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}


def download(s3: Any, source: S3Path, path: Path) -> bool:
    """Returns whether there was such an object."""
    size = size_of(s3, source)
    if size is None:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    with metered("Downloading", size, "B", sys.stdout.isatty()) as meter:
        s3.download_file(source.bucket, source.key, str(path), Callback=meter.advance)
    return True


def delete_folder(s3: Any, folder: S3Path) -> None:
    for path, _ in list(list_objects(s3, folder / "")):
        s3.delete_object(Bucket=path.bucket, Key=path.key)


def fetch(s3: Any, archive: S3Path, folder: Path, marker: str) -> bool:
    """Unpack the archive into an empty folder. Returns whether there is one, and it holds `marker`."""
    with scratch_folder() as scratch:
        if not download(s3, archive, scratch / "archive.tar.gz"):
            return False
        unpack(scratch / "archive.tar.gz", folder)
    return (folder / marker).is_file()
