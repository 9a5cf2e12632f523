"""`bertsmith transform`: the rows are read here as `predict` reads them, and only the answers come from SageMaker.

From S3 to a folder in S3, the files are used in place instead, and only a sample of them is read here.
"""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path

from bertsmith import stopping
from bertsmith.aws import earlier_answers
from bertsmith.aws import transform as jobs
from bertsmith.aws.clients import Clients, explained
from bertsmith.aws.destination import for_inference
from bertsmith.aws.instances import DEFAULT_TRANSFORM_TYPE
from bertsmith.aws.options import TransformOptions, flag, split_flags
from bertsmith.aws.requests import PREFIX, new_name, optional, print_requests, require_valid
from bertsmith.aws.s3 import S3Path, download, is_s3, list_objects, size_of, try_upload, upload
from bertsmith.aws.sample import MAX_LISTED, copy_sample, guess_listing, list_data
from bertsmith.commands.deploy import opened
from bertsmith.data.rows import Example
from bertsmith.errors import JobError, UserError, merged, plural, quote
from bertsmith.files import PREDICTIONS, scratch_folder
from bertsmith.models.manifest import Manifest
from bertsmith.process import log
from bertsmith.serving.cut_rows import CutRows
from bertsmith.serving.files import CheckedFile, check_file, each_prediction, write_predictions
from bertsmith.serving.inputs import read_input
from bertsmith.serving.options import ServerOptions
from bertsmith.serving.requests import CSV, JSON_LINES, LIST_KEYS, RequestError, RequestParser
from bertsmith.settings.resolve import Flags
from bertsmith.settings.schema import READING_KEYS
from bertsmith.staging import replacing
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Prediction

FILE_KEYS = ("format", "keep", "top_k", "max_new_tokens", *READING_KEYS)
CONTENT_TYPES = {".csv": CSV, ".jsonl": JSON_LINES, ".ndjson": JSON_LINES}
NOT_IN_PLACE = "To have it read on this machine instead, end --out with a file's name, such as predictions.csv."


def transform(place: str, data: str, out: str | None, flags: Flags) -> int:
    options, reading = split_flags(TransformOptions, "transform", flags, FILE_KEYS)
    require_valid(options, instance_type="TransformInstanceType", env="EnvironmentMap", follow="TransformJobName")
    if not out:
        raise UserError("transform needs --out: a file or a folder, here or in S3.")
    if options.follow and (options.dry_run or not options.follow.startswith(PREFIX)):
        raise UserError("--follow takes the name of a job that transform started, and cannot be a dry run.")
    source, target = (S3Path.parse(each) if is_s3(each) else Path(each) for each in (data, out))
    is_folder = out.endswith("/") or not Path(target.name).suffix or (isinstance(target, Path) and target.is_dir())
    in_place = (
        (source, target / "") if isinstance(source, S3Path) and isinstance(target, S3Path) and is_folder else None
    )
    if in_place and reading:
        raise UserError(f"{flag(min(reading))} cannot apply to data that is used in place. {NOT_IN_PLACE}")
    if is_folder:
        target /= str(Path(PREDICTIONS).with_suffix(".jsonl" if reading.get("format") == "jsonl" else ".csv"))
    if isinstance(source, S3Path) and f"{target}/".startswith(str(source / "")):
        raise UserError("--out is DATA, or inside it. Choose another place.", out)
    if not in_place and (options.env or {}).get("BERTSMITH_RESPONSE_FORMAT", "bertsmith") != "bertsmith":
        raise UserError("BERTSMITH_RESPONSE_FORMAT applies only to data that is used in place. Leave it out of --env.")

    with stopping.interrupting(), scratch_folder() as scratch, opened(place, options) as (clients, model):
        checked, written = None, target if isinstance(target, Path) else scratch / "out" / target.name
        if in_place:
            lines = _in_place(clients, *in_place, model.saved.manifest if model.saved else None, scratch / "sample")
        elif model.saved and (local := _on_this_machine(clients, source, scratch / "data")):
            checked = check_file(
                str(local), replace(model.saved, manifest=_with_ids(model.saved.manifest)), reading, written
            )
            lines = _write_requests(checked, model.saved.manifest, scratch, options.instance_count)
        elif isinstance(source, Path) and not any(source.parent.glob(source.name or ".*")) and not source.exists():
            raise UserError("No such file or folder.", data)
        else:
            lines = jobs.Lines(JSON_LINES, options.instance_count)
        name = options.follow or new_name(Path(source.name).stem)
        if not options.follow:
            options = for_inference(clients, options, model, {}, DEFAULT_TRANSFORM_TYPE)
        if clients and model.saved:
            if isinstance(target, S3Path):
                _require_reachable(clients, target, options.kms_key, by_us=not in_place)
            if in_place and not options.follow:
                with explained(f"look into {in_place[1]}", "No job was started."):
                    earlier_answers.require_none(clients.s3, in_place[1], lines.names)
            if not options.follow:
                jobs.start(clients, options, name, model, lines)
            _finish(clients, name, checked, model.saved.manifest, target, scratch / "answers")
            return 0
        requests = jobs.build_requests(options, name, model, lines)
    print_requests(requests)
    return 0


def _with_ids(manifest: Manifest) -> Manifest:
    """A column named id is copied to the predictions, if the model has no other use for that name."""
    has_own = manifest.id_col or "id" in (*manifest.text_col, *manifest.other_cols)
    return manifest if has_own else manifest.model_copy(update={"id_col": "id"})


def _require_reachable(clients: Clients, target: S3Path, kms_key: str | None, by_us: bool) -> None:
    """Before the job is paid for. Where the job's role does the writing, we can only see that the bucket is there."""
    with explained(f"write to {target if by_us else target.parent / ''}", "No job was started."):
        if by_us:
            try_upload(clients.s3, target, kms_key)
            size_of(clients.s3, target)  # keeping an earlier file takes the right to read it
        else:
            next(list_objects(clients.s3, target), None)


def _finish(
    clients: Clients, name: str, checked: CheckedFile | None, manifest: Manifest, target: S3Path | Path, folder: Path
) -> None:
    output = jobs.wait(clients, name)["TransformOutput"]
    answers = S3Path.parse(output["S3OutputPath"]) / ""
    again = f"The job has completed. To fetch its answers and clean up, repeat the command with --follow {name}."
    try:
        if checked and checked.out:
            with explained(f"bring the answers from {answers} to {target}", again):
                if not (parts := [path for path, _ in list_objects(clients.s3, answers)]):
                    raise JobError(f"Error: {answers} is empty. A job's answers are deleted once they are fetched.")
                for part in parts:
                    download(clients.s3, part, folder / part.name)
                try:
                    with replacing(checked.out) as draft:
                        fetched = [folder / part.name for part in parts]
                        rows = _write_answers(replace(checked, out=draft), manifest, fetched, answers)
                        earlier_answers.keep_file(checked.out, draft)
                except JobError as error:
                    kept = f"Its model in SageMaker, and {answers.parent / ''}, are kept until then."
                    raise JobError(f"{error}\n{again} {kept}", error.status) from None
                if isinstance(target, S3Path):
                    earlier_answers.keep_object(clients.s3, target)
                    upload(clients.s3, {target.name: checked.out}, target.parent, output.get("KmsKeyId"))
            log(f"Wrote {plural(rows, 'prediction')} to {target}.")
        else:
            log(f"The predictions are in {answers}: a .out file for each input file, with each row beside its answer.")
        jobs.clean_up(clients, name)
    except stopping.Stop:
        raise stopping.Stopped(again) from None


def _on_this_machine(clients: Clients | None, source: S3Path | Path, folder: Path) -> Path | None:
    if isinstance(source, Path) or not clients:
        return source if isinstance(source, Path) else None
    with explained(f"download {source}"):
        if not (listing := list_data(clients.s3, source)).is_whole:
            raise UserError(f"Has more than {MAX_LISTED:,} files. Give --out as a folder in S3.", str(source))
        for name in listing.sizes:
            download(clients.s3, listing.path(name), folder / name)
    return folder / source.name if listing.is_file else folder


def _as_input(example: Example, manifest: Manifest) -> dict[str, object]:
    item: dict[str, object] = {**example.cells, **optional(max_new_tokens=example.max_new_tokens)}
    item |= {manifest.text_pair_col: example.pair} if manifest.text_pair_col else {}
    return item | _text_cell(example.text, item, manifest.text_col)


def _request(item: Mapping[str, object], number: int, manifest: Manifest) -> dict[str, object]:
    """Under a key of the request, so that no column can be taken for one of the request's own."""
    key = next(key for key in LIST_KEYS if key not in (*manifest.text_col, *manifest.other_cols))
    return ({} if "id" in manifest.other_cols else {"id": number}) | {key: item}


def _text_cell(text: str, others: Mapping[str, object], columns: Sequence[str]) -> dict[str, str]:
    """`text` is the columns joined. A server that finds them all joins them itself, and then needs only the rest."""
    if len(columns) == 1 or set(columns) - set(others) != {"text"}:
        return {columns[0] if len(columns) == 1 else "text": text}
    before, _, after = "\n".join(str(others.get(name, "\0")) for name in columns).strip().partition("\0")
    return {"text": text.removeprefix(before).removesuffix(after) if len(text) > len(before + after) else ""}


def _write_requests(checked: CheckedFile, manifest: Manifest, folder: Path, instances: int) -> jobs.Lines:
    """The rows are dealt out to a file for each instance."""
    for warning in merged(checked.findings.warnings):
        log(f"Warning: {warning}")
    paths = [folder / f"part-{index:05}.jsonl" for index in range(instances)]
    numbers, longest = count(), 0
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("wb")) for path in paths]

        def record(examples: Iterable[Example]) -> Iterator[Prediction]:
            nonlocal longest
            for example, number in zip(examples, numbers, strict=False):
                if read_input(manifest, item := _as_input(example, manifest)) != example:
                    cause = f"The server would read input {number + 1} otherwise."
                    raise UserError(f"{cause} Give DATA the model's own columns.")
                line = json.dumps(_request(item, number, manifest)).encode() + b"\n"
                longest = max(longest, files[number % instances].write(line))
                yield TASKS[manifest.task].empty_prediction(manifest)

        if not (rows := each_prediction(checked, record, lambda _: None)):
            raise UserError("Has no rows, so there is nothing to predict.", checked.readings[0].part.name)
    return jobs.Lines(JSON_LINES, min(rows, instances), longest, {path.name: path for path in paths[:rows]})


def _write_answers(checked: CheckedFile, manifest: Manifest, parts: list[Path], origin: S3Path) -> int:
    """SageMaker joins each request to its answer, and so each answer can be checked against its row."""
    numbers = count()
    with ExitStack() as stack:
        files = [filter(bytes.strip, stack.enter_context(path.open("rb"))) for path in parts]

        def look_up(examples: Iterable[Example]) -> Iterator[Prediction]:
            for example, number in zip(examples, numbers, strict=False):
                line = json.loads(next(files[number % len(files)], b"{}"))
                answer = line.get("SageMakerOutput", line)
                request = _request(_as_input(example, manifest), number, manifest)
                missing = f"Error: {origin} has no answer for input {number + 1}."
                if not answer or any(line.get(key, sent) != sent for key, sent in request.items()):
                    raise JobError(f"{missing} DATA and MODEL must be the ones that the job was started with.")
                if "error" in answer:  # which may quote the row
                    raise JobError(f"{missing} The server refused it, and the file there says why.")
                yield {key: value for key, value in answer.items() if key != "id"}

        counted = CutRows(look_up, manifest)
        rows = write_predictions(checked, counted)
    if cut := counted.warning():
        log(f"Warning: {cut}")
    return rows


def _in_place(
    clients: Clients | None, source: S3Path, output: S3Path, manifest: Manifest | None, folder: Path
) -> jobs.Lines:
    if not (clients and manifest):
        if (listing := guess_listing(source)).is_file:
            return jobs.Lines(_content_type([source.name], source), 1, in_place=(source, output))
        log("A dry run cannot list the folder, and takes its files for JSON Lines.")
        return jobs.Lines(JSON_LINES, MAX_LISTED, in_place=(listing.uri, output))
    with explained(f"read {source}"):
        listing = list_data(clients.s3, source)
        # SageMaker reads every object that starts with the path, and Spark's markers are empty.
        found = [path for path, size in list_objects(clients.s3, listing.uri) if size] if listing.is_file else []
        if others := [path.name for path in found if path != source]:
            raise UserError(
                f"SageMaker would also read {quote(others[0])}. Move that away. {NOT_IN_PLACE}", str(source)
            )
        files = [name for name, size in listing.sizes.items() if size]
        content_type = _content_type(files, source)
        copy_sample(clients.s3, listing, folder)
    copied = [name for name in files if (folder / name).is_file()]
    longest = max(_check_lines(folder / name, content_type, manifest, str(listing.path(name))) for name in copied)
    longest *= 2  # it is only a sample
    return jobs.Lines(content_type, len(files), longest, in_place=(listing.uri, output), names=files)


def _content_type(files: list[str], source: S3Path) -> str:
    kinds = {CONTENT_TYPES.get(Path(name).suffix.lower()) for name in files}
    if len(kinds) != 1 or not (kind := kinds.pop()):
        raise UserError(f"To be used in place, its files must be all .csv or all .jsonl. {NOT_IN_PLACE}", str(source))
    return kind


def _check_lines(path: Path, content_type: str, manifest: Manifest, name: str) -> int:
    """Reads them as the server will, and returns the length of the longest."""
    body, options = path.read_bytes(), ServerOptions.model_validate({"batch": True, "max_payload_mb": 0})
    try:
        parsed = RequestParser(manifest, options).read(body, content_type, content_type)
    except RequestError as error:
        raise UserError(f"{error} {NOT_IN_PLACE}", name) from None
    if content_type == CSV and not parsed.header:
        cause = f"Its first line is not a comma-separated header with {quote(manifest.text_col[0])}."
        raise UserError(f"{cause} {NOT_IN_PLACE}", name)
    for row, record in enumerate(parsed.records, 1 + parsed.header):
        if record.fault:
            raise UserError(f"{record.fault} {NOT_IN_PLACE}", name, row, record.excerpt)
    reader = csv.reader(io.StringIO(body.decode(errors="replace") if content_type == CSV else "", newline=""))
    if row := next((row for row, _ in enumerate(reader, 1) if reader.line_num > row), 0):
        raise UserError(f"A cell has several lines, where SageMaker would cut it. {NOT_IN_PLACE}", name, row)
    return max(map(len, body.split(b"\n")))
