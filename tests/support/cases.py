"""A small job of each supervised task, for the tests that every one of them must pass."""

from collections.abc import Callable
from dataclasses import dataclass

from support.data import (
    TARGETS,
    entity_rows,
    messages,
    tickets,
    write_entities,
    write_jsonl,
    write_messages,
    write_numbers,
    write_records,
)
from support.tiny import save_model, save_sentence_encoder


@dataclass(frozen=True)
class Case:
    write: Callable  # given a folder, writes the files train, val and test
    save_start: Callable
    settings: dict
    columns: list[str]  # of an answer in the endpoint's CSV


def write_classes(folder):
    for seed, split in enumerate(("train", "val", "test")):
        write_messages(folder / f"{split}.csv", messages(45, seed))


def write_prices(folder):
    for seed, (split, count) in enumerate({"train": 150, "val": 60, "test": 60}.items()):
        write_numbers(folder / f"{split}.csv", count, seed)


def write_tickets(folder):
    for seed, (split, count) in enumerate({"train": 150, "val": 60, "test": 60}.items()):
        write_records(folder / f"{split}.csv", tickets(count, seed, missing=0.2 if split != "test" else 0))


def write_spans(folder):
    """The test rows have a type that is never trained, some wrong labels, and markup."""
    write_entities(folder / "train.jsonl", 150)
    write_entities(folder / "val.jsonl", 100, 1)
    rows = [(text, spans[at % 5 == 0 :]) for at, (text, spans) in enumerate(entity_rows(60, 2))]
    rows += [("<b>why</b> my invoice", [[3, 6, "<i>"], [11, 21, "DOC"]])]
    write_jsonl(folder / "test.jsonl", ({"text": text, "label": spans} for text, spans in rows))


CASES = {
    "classification": Case(
        write_classes,
        save_sentence_encoder,
        {"test_file": "test.csv", "epochs": 1},
        [f"{name}_{rank}" for rank in (1, 2, 3) for name in ("label", "confidence")],
    ),
    "regression": Case(
        write_prices,
        save_sentence_encoder,
        {"test_file": "test.csv", "epochs": 6, "lr": 2e-3, "dropout": 0},
        ["value", "interval_low", "interval_high"],
    ),
    "ner": Case(
        write_spans,
        save_model,
        {"test_file": "test.jsonl", "epochs": 8, "lr": 5e-3, "dropout": 0, "max_seq_length": 18},
        ["entities"],
    ),
    "multi_target": Case(
        write_tickets,
        save_sentence_encoder,
        {"targets": TARGETS, "test_file": "test.csv", "epochs": 1},
        [
            *(f"team/{name}_{rank}" for rank in (1, 2, 3) for name in ("label", "confidence")),
            *(f"price/{name}" for name in ("value", "interval_low", "interval_high")),
        ],
    ),
}


def prepare_case(task, folder):
    """Writes data/ and start/, and returns the job's settings."""
    case = CASES[task]
    case.write(folder / "data")
    return {"task": task, "model_name": str(case.save_start(folder / "start")), **case.settings}
