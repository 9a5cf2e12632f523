"""Data in S3 that the job reads where it is, and answers into a folder there. Only a sample is checked here."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

from bertsmith.aws.clients import Clients, explained
from bertsmith.aws.s3 import S3Path, list_objects
from bertsmith.aws.sample import MAX_LISTED, copy_sample, guess_listing, list_data
from bertsmith.aws.transform import Answers, Lines
from bertsmith.errors import UserError, quote
from bertsmith.models.manifest import Manifest
from bertsmith.process import log
from bertsmith.serving.bodies import CSV, JSON_LINES
from bertsmith.serving.options import ServerOptions
from bertsmith.serving.records import RequestError
from bertsmith.serving.requests import RequestParser

CONTENT_TYPES = {".csv": CSV, ".jsonl": JSON_LINES, ".ndjson": JSON_LINES}
OTHER_ROUTE = "To have it read on this machine instead, end --out with a file's name, such as predictions.csv."


@dataclass(frozen=True)
class InPlace:
    lines: Lines
    output: S3Path

    @staticmethod
    def check(clients: Clients, source: S3Path, output: S3Path, manifest: Manifest, scratch: Path) -> "InPlace":
        sample = scratch / "sample"
        with explained(f"read {source}"):
            listing = list_data(clients.s3, source)
            if listing.is_file:
                _require_alone(clients, source)
            files = [name for name, size in listing.sizes.items() if size]  # Spark's markers are empty
            content_type = _content_type(files, source)
            copy_sample(clients.s3, listing, sample)
        longest = 0
        for name in files:
            if (sample / name).is_file():
                body = (sample / name).read_bytes()
                _check_lines(body, content_type, manifest, str(listing.path(name)))
                longest = max(longest, *map(len, body.split(b"\n")))
        # Twice that, since it is only a sample.
        lines = Lines(content_type, len(files), 2 * longest, in_place=(listing.uri, output), names=files)
        return InPlace(lines, output)

    def require_reachable(self, clients: Clients, kms_key: str | None) -> None:
        """The job's role does the writing, so we can only see that the bucket is there."""
        with explained(f"write to {self.output}", "No job was started."):
            next(list_objects(clients.s3, self.output), None)

    def deliver(self, clients: Clients, answers: Answers, again: str) -> None:
        contents = "a .out file for each input file, with each row beside its answer"
        log(f"The predictions are in {answers.folder}: {contents}.")


def guess_lines(source: S3Path, output: S3Path) -> Lines:
    """For a dry run, which goes by the name."""
    listing = guess_listing(source)
    if listing.is_file:
        return Lines(_content_type([source.name], source), 1, in_place=(source, output))
    log("A dry run cannot list the folder, and takes its files for JSON Lines.")
    return Lines(JSON_LINES, MAX_LISTED, in_place=(listing.uri, output))


def _require_alone(clients: Clients, file: S3Path) -> None:
    """SageMaker reads every object that starts with the path."""
    for path, size in list_objects(clients.s3, file):
        if size and path != file:
            raise UserError(f"SageMaker would also read {quote(path.name)}. Move that away. {OTHER_ROUTE}", str(file))


def _content_type(files: list[str], source: S3Path) -> str:
    kinds = {CONTENT_TYPES.get(Path(name).suffix.lower()) for name in files}
    kind = kinds.pop() if len(kinds) == 1 else None
    if kind is None:
        raise UserError(f"To be used in place, its files must be all .csv or all .jsonl. {OTHER_ROUTE}", str(source))
    return kind


def _check_lines(body: bytes, content_type: str, manifest: Manifest, name: str) -> None:
    """Reads them as the server will."""
    options = ServerOptions.model_validate({"batch": True, "max_payload_mb": 0})
    try:
        parsed = RequestParser(manifest, options).read(body, content_type, content_type)
    except RequestError as error:
        raise UserError(f"{error} {OTHER_ROUTE}", name) from None
    if content_type == CSV and not parsed.header:
        cause = f"Its first line is not a comma-separated header with {quote(manifest.text_col[0])}."
        raise UserError(f"{cause} {OTHER_ROUTE}", name)
    for row, record in enumerate(parsed.records, 2 if parsed.header else 1):
        if record.fault:
            raise UserError(f"{record.fault.message} {OTHER_ROUTE}", name, row, record.fault.excerpt)
    if content_type == CSV:
        _require_a_line_for_each_row(body, name)


def _require_a_line_for_each_row(body: bytes, name: str) -> None:
    reader = csv.reader(io.StringIO(body.decode(errors="replace"), newline=""))
    for row, _ in enumerate(reader, 1):
        if reader.line_num > row:
            raise UserError(f"A cell has several lines, where SageMaker would cut it. {OTHER_ROUTE}", name, row)
