"""Finding each split's files: one file, a glob, a folder of parts, or a channel of its own."""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from bertsmith.errors import Findings, UserError, listing, names, suggestion
from bertsmith.files import Inputs, describe_contents
from bertsmith.settings.schema import Settings

SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "validation", "valid", "dev"), "test": ("test",)}


LABEL_FILE = "labels.csv"
_DATA_FILE = re.compile(
    r"(.*?)\.(csv|tsv|tab|txt|jsonl?|ndjson|manifest|parquet|xlsx|conll|iob2?|bio|bmes)(\.gz)?", re.IGNORECASE
)
# Hidden files, Spark's and Office's leavings, the markers of a synced folder, and our own side files.
_NOT_DATA = re.compile(
    r"[._].*|~\$.*|.*\.(crc|md|sagemaker-upload\w+)|thumbs\.db|desktop\.ini"
    r"|labels\.(csv|txt)|labels_metadata\.json|training_config\.json|config|finetuned",
    re.IGNORECASE,
)
_PAPERS = re.compile(r"(readme|licen[sc]e)(\.(txt|rst|html|pdf))?|(?-i:LICEN[SC]E-[A-Z]+)", re.IGNORECASE)
_TEXT_FILE = re.compile(r"(?!(vocab|merges|requirements)\.txt$).*\.txt(\.gz)?", re.IGNORECASE)
_TABLE_FILE = re.compile(r".*\.(csv|tsv|tab|jsonl?|ndjson|manifest|parquet|xlsx|gz)", re.IGNORECASE)
_FURTHER_PART = re.compile(r"train(ing)?([-_. (]*(part|extra|more|new|\d).*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Part:
    name: str  # for messages
    path: Path
    section: str | None = None  # a sheet, or a key of a JSON object
    documents: tuple[Path, ...] = ()  # where `path` is a folder of classes: its files, each of which is one text

    @property
    def files(self) -> tuple[Path, ...]:
        return self.documents or (self.path,)

    @property
    def suffix(self) -> str:
        """Of the file's name, without .gz."""
        return Path(self.path.name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class Source:
    name: str
    parts: tuple[Part, ...]
    folder: Path | None = None  # that they were listed from, or where their glob starts


def find_sources(settings: Settings, inputs: Inputs, is_corpus: bool, findings: Findings) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    for split in SPLIT_NAMES:
        with findings.collecting():
            if source := find_split(split, settings, inputs, is_corpus, findings):
                sources[split] = source if is_corpus else as_class_folders(source, settings)
    if "train" in sources:
        if not (inputs.train_file or settings.train_file):
            sources = _beside(sources["train"], settings, inputs) | sources
        sources = _disjoint(sources, settings)
        report_unused_files(sources.values(), settings, inputs, is_corpus, findings)
    return sources


def _beside(train: Source, settings: Settings, inputs: Inputs) -> dict[str, Source]:
    """The splits that a layout has by convention: test/ beside train/ with its classes, and x.valid beside x.train."""
    part = train.parts[0]
    if part.documents and (test := _named_after("test", inputs.folder)):
        is_a_class = part.path == inputs.folder and _is_one_class(test, settings)
        return {} if is_a_class else {"test": as_class_folders(test, settings, flat=True)}
    if part.path.parent == inputs.folder / "data" and (found := _named_after("val", part.path.parent)):
        return {"val": _of(f"data/{found.name}", [each.path for each in found.parts], inputs.folder)}
    siblings = (part.path.with_suffix(f".{name}") for name in SPLIT_NAMES["val"] if part.suffix == ".train")
    val = next(filter(Path.is_file, siblings), None)
    return {"val": _of(val.name, [val], inputs.folder)} if val else {}


def as_class_folders(source: Source, settings: Settings, flat: bool = False) -> Source:
    """One part for the whole folder, if its subfolders hold texts and not tables. With `flat` it need have none."""
    folder = source.folder
    if folder is None or settings.header is not None or settings.delimiter or settings.text_col[0].isdecimal():
        return source
    is_glob = glob.has_magic(source.name) and folder.name != Path(source.name).name
    paths = [part.path for part in source.parts] if is_glob else _documents_under(folder)
    nested = [path for path in paths if path.parent != folder] or (paths if flat else [])
    texts = [path for path in nested if not is_table_file(path)]
    sample = texts[:: 1 + len(texts) // 7]
    if 2 * len(texts) <= len(nested) or 2 * sum(_holds_table(path, settings) for path in sample) > len(sample):
        return source
    return replace(source, parts=(Part(source.name, folder, documents=tuple(paths)),))


def is_table_file(path: Path) -> bool:
    return bool(_TABLE_FILE.fullmatch(path.name))


def _holds_table(path: Path, settings: Settings) -> bool:
    """Whether a file such as 2024/may.txt or part-00000 is many rows."""
    try:
        with path.open("rb") as file:
            head = file.read(4096).replace(b"\0", b"").decode("utf-8", "ignore").lstrip("\ufeff")
    except OSError:
        return False
    lines = [line for line in head.splitlines() if line.strip()][:20]
    cells = {re.sub(r"[\W_]", "", cell.casefold()) for line in lines[:-1] for cell in re.split(r"[\t,;|]", line)}
    has_header = re.sub(r"[\W_]", "", settings.text_col[0].casefold()) in cells
    # The last line may be cut short, and those of an e-mail's header may have tabs.
    rows = [re.sub(r'"[^"]*"|^[\w-]+:\t', "", line) for line in lines[:-1]]
    is_regular = len(rows) > 2 and any(
        len(counts := {row.count(mark) for row in rows}) == 1 and 0 not in counts for mark in "\t,;|"
    )
    return has_header or is_regular or bool(re.match(r'PAR1|__label__|\s*(\[\s*)?\{\s*"', head))


def _documents_under(folder: Path) -> list[Path]:
    """A class may have any name, so of folders only hidden ones and the job's own are skipped."""
    found = []
    for place, folders, files in os.walk(folder, followlinks=True):
        here = Path(place)
        folders[:] = sorted(name for name in folders if _may_be_class(here / name, here == folder))
        found += [here / name for name in sorted(files) if _is_document(here / name, here == folder)]
    return found


def _may_be_class(path: Path, is_top: bool) -> bool:
    if path.name.startswith(".") or path.name == "__MACOSX" or (path.is_symlink() and not is_top):
        return False
    is_ours = path.name in ("config", "finetuned") and any(
        each.suffix in (".json", ".safetensors", ".bin", ".gz") for each in path.rglob("*")
    )
    return not (is_ours or (path / "config.json").is_file())


def _is_document(path: Path, is_top: bool) -> bool:
    """Inside a class, a text may be Markdown, or be named by an id that starts with an underscore."""
    if is_top or path.name.startswith((".", "_SUCCESS")) or path.name.lower().startswith("readme."):
        return not _is_aside(path)
    return path.name.startswith("_") or path.suffix == ".md" or not _is_aside(path)


def _disjoint(sources: Mapping[str, Source], settings: Settings) -> dict[str, Source]:
    """A glob or a folder of training parts does not take in the other splits' files or the label file."""

    def files(split: str) -> set[tuple[object, str | None]]:
        return {(part.path.resolve(), part.section) for part in sources[split].parts} if split in sources else set()

    train, others = sources["train"], files("val") | files("test")
    own = [part for part in train.parts if (part.path.resolve(), part.section) not in others]
    if own and own[0].documents:
        taken = {path for split in sources if split != "train" for part in sources[split].parts for path in part.files}
        own = [replace(own[0], documents=tuple(path for path in own[0].documents if path not in taken))]
    own = [part for part in own if part.name not in (settings.label_file, settings.label_descriptions)]
    if own:
        return {**sources, "train": replace(train, parts=tuple(own))}
    # Told to train on val.csv: then it is not the default validation file too.
    return {split: source for split, source in sources.items() if split != "val" or settings.val_file}


def find_split(split: str, settings: Settings, inputs: Inputs, is_corpus: bool, findings: Findings) -> Source | None:
    """None for a validation or test split that the job does not have."""
    key = f"{split}_file"
    channel = next((inputs.channels[name] for name in SPLIT_NAMES[split] if name in inputs.channels), None)
    if split == "train" and inputs.train_file and settings.train_file:
        raise UserError("DATA is a file and train_file is set too. Give DATA as the folder, or leave train_file out.")
    if frame := inputs.frames.get(split):
        return Source(frame.name, (Part(frame.name, frame),))
    if split == "train" and inputs.train_file:
        return find_named(inputs.train_file, key, [inputs.folder])
    if given := getattr(settings, key):
        return _find_setting(given, key, [*filter(None, [channel]), inputs.folder], findings)
    if channel:
        source = _named_after(split, channel) or replace(
            _of(f"the {channel.name} channel", _files_under(channel), channel.parent), folder=channel
        )
        if not source.parts:
            raise UserError(f"The {channel.name} channel holds no data file. Check its S3 path.")
        return source
    if inputs.train_file or split == "test":
        return None
    found = _named_after(split, inputs.folder)
    if found and not is_corpus and _is_one_class(found, settings):
        found = None
    if is_corpus and not found:
        texts = [path for path in _entries(inputs.folder) if _of_corpus(split).fullmatch(path.name)]
        found = _of(listing([path.name for path in texts], 3), texts, inputs.folder) if texts else None
    return found or (_sole_data(inputs.folder, settings, is_corpus) if split == "train" else None)


def _is_one_class(source: Source, settings: Settings) -> bool:
    """As train/ is beside bus/ and plane/."""
    if source.folder is None or any(part.path.parent != source.folder for part in source.parts):
        return False
    splits = {name for names in SPLIT_NAMES.values() for name in names}
    folders = (path for path in source.folder.parent.iterdir() if path.is_dir() and _may_be_class(path, is_top=True))
    siblings = (path for path in folders if path.name.lower() not in splits)
    return bool(as_class_folders(source, settings, flat=True).parts[0].documents) and any(siblings)


def _find_setting(name: str, key: str, folders: list[Path], findings: Findings) -> Source:
    """A setting may also hold a path from the working directory."""
    source = find_named(name, key, [*folders, Path()])
    path = source.parts[0].path
    if "/" not in name and not any(
        path.resolve() == (folder / path).resolve() or path.is_relative_to(folder) for folder in folders
    ):
        findings.warn(
            f"Not in {folders[-1]}, so the one in the working directory is used. To say so, write ./{name}.", name
        )
    return source


def find_file(key: str, settings: Settings, inputs: Inputs, findings: Findings) -> Part | None:
    """The one that a setting names."""
    if not (name := getattr(settings, key)):
        return None
    parts = _find_setting(name, key, [inputs.folder], findings).parts
    if len(parts) > 1:
        raise UserError(f"{key} must name one file.", name)
    return parts[0]


def find_label_file(settings: Settings, inputs: Inputs, findings: Findings) -> Part | None:
    if part := find_file("label_file", settings, inputs, findings):
        return part
    default = inputs.folder / LABEL_FILE
    return Part(LABEL_FILE, default) if default.is_file() and not inputs.train_file else None


def report_unused_files(
    sources: Iterable[Source], settings: Settings, inputs: Inputs, is_corpus: bool, findings: Findings
) -> None:
    if inputs.train_file:
        return
    splits, sources = [name for aliases in SPLIT_NAMES.values() for name in aliases], list(sources)
    used = {part.path.resolve() for source in sources for part in source.parts}
    used |= {
        (inputs.folder / name).resolve()
        for name in filter(
            None, [settings.label_file or LABEL_FILE, settings.label_descriptions, settings.model_config_file]
        )
    }
    used |= {
        (part.path / name).resolve() for source in sources for part in source.parts if part.documents for name in splits
    }
    used |= {parent for path in used for parent in path.parents}
    for folder in dict.fromkeys(
        [inputs.folder, *(inputs.channels[name] for name in splits if name in inputs.channels)]
    ):
        entries = _entries(folder) if folder.is_dir() and os.access(folder, os.R_OK) else []
        present = [
            path
            for path in entries
            if (path.name.lower() in splits if path.is_dir() else _stem(path) or path.suffix[1:] in splits)
        ]
        unused = [path for path in present if path.resolve() not in used]
        # Whoever sets train_file has chosen among them.
        parts = [] if settings.train_file else _further_parts(unused, present)
        if parts:
            findings.error(
                f"Named like more training data: {names(path.name for path in parts)}. Set train_file to a glob such "
                "as 'train*' to train on all the files, or to the one file that is meant."
            )
        if is_corpus and folder == inputs.folder and not settings.train_file:
            _report_skipped_in_corpus(folder, used, findings)
        if others := [path.name for path in unused if path not in parts]:
            findings.note(f"Not used: {names(others)}. To use one, set train_file, val_file or test_file.")


def _further_parts(unused: list[Path], present: list[Path]) -> list[Path]:
    """As train2.csv is beside train.csv. But train.xlsx or train/ is what that file was made from."""

    def stem(path: Path) -> str:
        return _stem(path) or path.name

    used = {stem(path) for path in present if path not in unused}
    return [path for path in unused if _FURTHER_PART.fullmatch(stem(path)) and stem(path) not in used]


def _report_skipped_in_corpus(folder: Path, used: set[Path], findings: Findings) -> None:
    """Beside its text files, in their own folders."""
    places = {path.parent for path in used if _TEXT_FILE.fullmatch(path.name) and path.is_relative_to(folder.resolve())}
    paths = (path for place in sorted(places) for path in sorted(place.iterdir()) if path not in used)
    odd = (path.name for path in paths if path.suffix == ".md" or (_stem(path) and path.name.startswith("_")))
    if skipped := [name for name in odd if not name.lower().startswith("readme")]:
        findings.warn(f"Not part of the corpus: {names(skipped)}. To train on other files, set train_file to a glob.")


def find_named(name: str, key: str, folders: list[Path]) -> Source:
    """`book.xlsx#2024` names a section of a file, and `data.json#train+extra` several."""
    stem, mark, sections = name.rpartition("#")
    for folder in folders:
        if source := _matching(name, folder):
            return source
        if mark and (source := _matching(stem, folder)):
            parts = (Part(f"{p.name}#{each}", p.path, each) for p in source.parts for each in sections.split("+"))
            return Source(name, tuple(parts))
    raise _missing(key, name, folders[0])


def _matching(name: str, folder: Path) -> Source | None:
    path = folder / os.path.expanduser(name)
    if os.path.isfile(path):
        return Source(name, (Part(name, path),))
    if os.path.isdir(path):
        files = _files_under(path)
    else:
        path = folder.joinpath(*takewhile(lambda step: not glob.has_magic(step), Path(name).parts))
        matches = (folder / match for match in glob.glob(name, root_dir=folder, recursive=True))  # noqa: PTH207
        files = sorted(match for match in matches if match.is_file() and (name.endswith(".md") or not _is_aside(match)))
    return replace(_of(name, files, folder), folder=path) if files else None


def _named_after(split: str, folder: Path) -> Source | None:
    """train.csv, or else train.jsonl, train/ or train-00001-of-00004.parquet; likewise for the other splits."""
    if (folder / f"{split}.csv").is_file():
        return _matching(f"{split}.csv", folder)
    pattern = re.compile(
        rf"({'|'.join(SPLIT_NAMES[split])})([-_.]?(part[-_]?)?\d+(-of-\d+(-[0-9a-f]{{16}})?)?)?", re.IGNORECASE
    )
    found = [path for path in _entries(folder) if pattern.fullmatch(path.name if path.is_dir() else _stem(path))]
    if not _are_parts(found):
        raise UserError(f"{names(path.name for path in found)} could each be the {split} data. Set {split}_file.")
    if len(found) == 1:
        return _matching(found[0].name, folder)
    return _of(_pattern_of(found[0]), found, folder) if found else None


def _sole_data(folder: Path, settings: Settings, is_corpus: bool) -> Source:
    """A folder whose only data is one file, numbered parts or the texts of a corpus, needs no train_file."""
    taken = {
        settings.val_file,
        settings.test_file,
        settings.label_file,
        settings.label_descriptions,
        settings.model_config_file,
    }
    other_splits = re.compile(rf"({'|'.join(SPLIT_NAMES['val'] + SPLIT_NAMES['test'])})(?![a-z]).*", re.IGNORECASE)
    files = [path for path in _entries(folder) if path.is_file() and path.name not in taken]
    files = [
        path for path in files if (_stem(path) or path.name.startswith("part-")) and not other_splits.match(path.name)
    ]
    if is_corpus and (texts := _corpus_texts(folder, taken)):
        if tables := [path.name for path in files if not _TEXT_FILE.fullmatch(path.name)]:
            raise UserError(f"{names(tables)} or the text files could each be the train data. Set train_file.")
        return _of(str(texts[0].relative_to(folder)) if len(texts) == 1 else "*.txt", texts, folder)
    fasttext = [path for path in _entries(folder) if path.suffix == ".train" and path.is_file()]
    if len(fasttext) == 1 and not (is_corpus or any(map(is_table_file, files))):  # x.txt is often all its splits
        return _of(fasttext[0].name, fasttext, folder)
    whole = Source(f"{folder.absolute().name}/", (), folder)
    # Notes often lie beside the classes.
    if (
        not is_corpus
        and not any(map(is_table_file, files))
        and as_class_folders(whole, settings).parts
        and not any(_holds_table(path, settings) for path in files)
    ):
        return whole
    if files and _are_parts(files):
        return _of(files[0].name if len(files) == 1 else _pattern_of(files[0]), files, folder)
    if (folder / "data").is_dir() and (found := _named_after("train", folder / "data")):  # as in a hub repository
        return _of(f"data/{found.name}", [part.path for part in found.parts], folder)
    # In a format that is not found by its extension, and that the reader will name.
    entries = _entries(folder)
    named = [path for path in entries if path.is_file() and "train" in path.name.lower().split(".")]
    if len(lone := named or entries) == 1 and lone[0].is_file() and (named or not _stem(lone[0])):
        return _of(lone[0].name, lone, folder)
    raise _missing("train_file", "train.csv", folder)


def _corpus_texts(folder: Path, taken: set[str | None]) -> list[Path]:
    def is_training(path: Path) -> bool:
        top = path.relative_to(folder).parts[0]
        return top not in taken and not any(_of_corpus(split).fullmatch(top) for split in ("val", "test"))

    return [path for path in _files_under(folder) if _TEXT_FILE.fullmatch(path.name) and is_training(path)]


def _of_corpus(split: str) -> re.Pattern[str]:
    """A corpus also comes as ptb.valid.txt or wiki.test.raw."""
    name = "|".join(SPLIT_NAMES[split])
    return re.compile(rf"({name})|(.*[._-])?({name})([-_.]?\d+)?\.(txt|raw|tokens)(\.gz)?", re.IGNORECASE)


def _are_parts(paths: list[Path]) -> bool:
    return len(set(map(_pattern_of, paths))) <= 1 and (len(paths) == 1 or all(path.is_file() for path in paths))


def _pattern_of(path: Path) -> str:
    return re.sub(r"(?<=-)[0-9a-f]{16}(?=\.)|\d+", "*", path.name)


def _stem(path: Path) -> str:
    match = _DATA_FILE.fullmatch(path.name)
    return match[1] if match else ""


def _is_aside(path: Path) -> bool:
    return bool(_NOT_DATA.fullmatch(path.name) or (_PAPERS.fullmatch(path.name) and path.is_file()))


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not _is_aside(path))
    except OSError as error:
        raise UserError(f"Cannot be listed: {error.strerror}.", str(folder)) from None


def _files_under(folder: Path) -> list[Path]:
    files: list[Path] = []
    for path in _entries(folder):
        files += [path] if path.is_file() else _files_under(path) if path.is_dir() and not path.is_symlink() else []
    return files


def _of(name: str, files: Iterable[Path], folder: Path) -> Source:
    parts = (Part(str(path.relative_to(folder) if path.is_relative_to(folder) else path), path) for path in files)
    return Source(name, tuple(parts))


def _missing(key: str, name: str, folder: Path) -> UserError:
    present = [path.name for path in sorted(folder.glob("*")) if not path.name.startswith(".")]
    fix = f"Set {key} to a file, a folder of parts or a glob such as '*.csv'."
    return UserError(f"No such file in {folder}.{suggestion(name, present)} {describe_contents(folder)} {fix}", name)
