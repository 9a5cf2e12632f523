"""Errors and warnings for the user, and helpers for wording them."""

import difflib
import re
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum

SHOWN = 5  # examples named in one message
OUT_OF_MEMORY = (
    "Cannot allocate memory",
    "out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "can't allocate memory",
    "std::bad_alloc",
)
# By their text, because safetensors and tokenizers raise no OSError.
DISK_FAULTS = {
    **dict.fromkeys(
        ["No space left on device", "Disk quota exceeded"],
        "The disk is full (no space left on device). Free some space, or raise the job's volume size.",
    ),
    "File too large": "File too large for this system's limit. Raise `ulimit -f`, or use another disk.",
}


class ExitStatus(IntEnum):
    """After a signal it is 128 and the signal's number, as in a shell."""

    OK = 0
    FAILURE = 1
    USER_ERROR = 2
    INTERRUPTED = 130
    PIPE_CLOSED = 141
    TERMINATED = 143


@dataclass(frozen=True)
class Fault:
    """A cause and its fix. `row` is the number that a spreadsheet shows.

    The message goes to logs, which many can read, so it never quotes the user's texts. `excerpt` may.
    """

    message: str
    file: str | None = None
    row: int | None = None
    excerpt: str | None = None  # such as "The first is 'my parcel is late'."

    def __str__(self) -> str:
        place = ", ".join(filter(None, [self.file, f"row {self.row}" if self.row else None]))
        return f"{place}: {self.message}" if place else self.message

    def with_excerpt(self) -> str:
        """For the report, and for `check` on a terminal."""
        return f"{self} {self.excerpt}" if self.excerpt else str(self)


class JobError(Exception):
    """Ends the job with a message and an exit status, and no traceback."""

    def __init__(self, message: str, status: int = ExitStatus.FAILURE) -> None:
        super().__init__(message)
        self.status = int(status)


class UserError(JobError):
    """The settings or the data are at fault."""

    def __init__(
        self, message: str, file: str | None = None, row: int | None = None, excerpt: str | None = None
    ) -> None:
        self.fault = Fault(message, file, row, excerpt)
        super().__init__(f"Error: {self.fault}", ExitStatus.USER_ERROR)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in OUT_OF_MEMORY)


def row_too_large(tokens: int) -> UserError:
    return UserError(
        f"Out of memory on a single row of {plural(tokens, 'token')}. Lower max_seq_length, set "
        "gradient_checkpointing to true, or choose a smaller model or a larger instance."
    )


def not_finite(model: str | None = None) -> UserError:
    return UserError("The model's scores are not finite, so its weights are damaged. Copy it again.", model)


def disk_fault(error: Exception) -> str:
    if known := next((fault for sign, fault in DISK_FAULTS.items() if sign in str(error)), None):
        return known
    return f"{error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)}."


def as_job_error(error: Exception) -> JobError:
    """The cause first. A traceback follows only where the fault may be ours."""
    if isinstance(error, JobError):
        return error
    if is_out_of_memory(error):
        return JobError(f"Error: Out of memory. Choose a smaller model or a larger instance. ({first_line(error)})")
    if (isinstance(error, OSError) and error.errno) or any(sign in str(error) for sign in DISK_FAULTS):
        place = getattr(error, "filename", None)
        return JobError(f"Error: {Fault(disk_fault(error), str(place) if place else None)}")
    trace = "".join(traceback.format_exception(error))
    return JobError(f"Error: {type(error).__name__}: {first_line(error)}\n\n{trace}")


@dataclass
class Findings:
    """Gathers faults, so that one run reports all of them. Notes say what was detected."""

    errors: list[Fault] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)
    notes: list[Fault] = field(default_factory=list)
    is_sample: bool = False  # whether only some of the rows are checked

    def error(self, message: str, file: str | None = None, row: int | None = None, excerpt: str | None = None) -> None:
        self.errors.append(Fault(message, file, row, excerpt))

    def error_of_all_rows(self, message: str, file: str | None = None) -> None:
        """One that the rows outside a sample may put right, as in a file that is sorted by label."""
        if self.is_sample:
            sample = f"the sample of {file}" if file else "the sample"
            self.warn(f"In {sample}: {message} The job will fail if that holds for all.")
        else:
            self.error(message, file)

    def warn(self, message: str, file: str | None = None, row: int | None = None, excerpt: str | None = None) -> None:
        self.warnings.append(Fault(message, file, row, excerpt))

    def note(self, message: str, file: str | None = None, row: int | None = None, excerpt: str | None = None) -> None:
        self.notes.append(Fault(message, file, row, excerpt))

    def extend(self, other: "Findings") -> None:
        self.errors += other.errors
        self.warnings += other.warnings
        self.notes += other.notes

    def raise_errors(self, show: Callable[[Fault], str] = str) -> None:
        """All in one. The first leads, since SageMaker shows only the start of the failure file."""
        if self.errors:
            raise UserError("\nError: ".join(map(show, merged(self.errors))))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Record a UserError, and go on after the block."""
        try:
            yield
        except UserError as error:
            self.errors.append(error.fault)


def merged(faults: Iterable[Fault]) -> list[Fault]:
    """What holds for many files, as it often does for parts, is said once."""
    alike: dict[tuple[str, int | None], list[Fault]] = {}
    for fault in dict.fromkeys(faults):
        alike.setdefault((fault.message, fault.row), []).append(fault)
    result = []
    for group in alike.values():
        files = [fault.file for fault in group if fault.file]
        result.append(replace(group[0], file=listing(files, 3) or None))
    return result


def quote(value: object, limit: int = 60) -> str:
    """Show a user's value on one line, with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= limit else text[: limit - 3] + "...")


def listing(items: Sequence[object], limit: int = SHOWN) -> str:
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def names(items: Iterable[object], limit: int = 12) -> str:
    return listing([quote(item) for item in items], limit)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name[:200].casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def suggestion(name: str, known: Iterable[str]) -> str:
    match = nearest(name, known) if re.search(r"[^\W\d]", name) else None  # 12 is no misspelling of 2
    return "" if match is None else f" Did you mean {quote(match)}?"


def refuse_unknown_options(command: str, given: Iterable[str], known: Collection[str]) -> None:
    if unknown := next((key for key in given if key not in known), None):
        raise UserError(f"{command} has no option {quote(unknown)}.{suggestion(unknown, known)} It has {names(known)}.")


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(". ") if lines else type(error).__name__
