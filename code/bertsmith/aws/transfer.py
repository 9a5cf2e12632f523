"""The job's data up to S3, and its model and results down."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from botocore.exceptions import ClientError
from rich import progress as bars
from rich.filesize import decimal

from bertsmith.aws.bundle import Bundle
from bertsmith.aws.clients import code_of
from bertsmith.aws.job_request import Place
from bertsmith.faults import counted
from bertsmith.files import publishing, scratch_folder
from bertsmith.layout import OPTIONAL_FILES
from bertsmith.log import say
from bertsmith.models.archive import unpack


def upload(s3: Any, bundle: Bundle, place: Place) -> None:
    say(f"Uploading {counted(len(bundle.files), 'file')}, {decimal(bundle.size)}, to {place.uri('input/')}")
    with _showing(bundle.size) as advance, create_transfer_manager(s3, TransferConfig()) as manager:
        watchers = [ProgressCallbackInvoker(advance)]
        transfers = [
            manager.upload(str(path), place.bucket, place.key(f"input/{name}"), subscribers=watchers)
            for name, path in bundle.files.items()
        ]
        for transfer in transfers:
            transfer.result()


def fetch(s3: Any, uri: str, folder: Path, marker: str) -> bool:
    """Unpack the archive at `uri` into `folder`. Where there is none that holds `marker`, `folder` stays as it is."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    try:
        size = s3.head_object(Bucket=bucket, Key=key)["ContentLength"]
    except ClientError as error:
        if code_of(error) != "404":
            raise
        return False
    with scratch_folder() as scratch:
        with _showing(size) as advance:
            s3.download_file(bucket, key, str(scratch / "archive.tar.gz"), Callback=advance)
        unpack(scratch / "archive.tar.gz", scratch / "unpacked")
        if not (scratch / "unpacked" / marker).is_file():
            return False
        with publishing(folder, marker, OPTIONAL_FILES) as staging:
            for entry in (scratch / "unpacked").iterdir():
                shutil.move(entry, staging)
    return True


@contextmanager
def _showing(total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal; in a log, a line for each tenth of a large transfer."""
    columns = (bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn())
    with bars.Progress(*columns, transient=True, disable=not sys.stdout.isatty()) as bar:
        task, tenths = bar.add_task("", total=total), {0}

        def advance(size: int) -> None:
            bar.advance(task, size)
            if bar.disable and total > 2**23 and (tenth := int(10 * bar.tasks[0].completed / total)) not in tenths:
                tenths.add(tenth)
                say(f"  {10 * tenth}% of {decimal(total)}")

        yield advance
