"""Entities are read by their shape, whatever tool wrote them and however it counts."""

import json
import random

import pytest

from bertsmith.data.formats.batches import whole_table
from bertsmith.data.sources import Part
from bertsmith.errors import Findings
from bertsmith.settings.schema import Settings
from bertsmith.tasks import TASKS
from support.data import write_csv, write_jsonl
from support.forms import save
from support.reading import read, read_entities

PLAIN = ["left", "for", "and", "\U0001f600", "\U0001f468\u200d\U0001f467", "cafe\u0301", "très", "#7", "nan", "5"]
NAMES = {
    "PER": ["Zo\xeb", "Rene\u0301e", "O'Neil", "Ann"],
    "LOC": ["K\xf6ln", "\u041c\u0438\u043d\u0441\u043a", "Rome"],
}


def sentences(seed, count=25):
    """Each is a list of words with their tags. A plain word parts any two entities."""
    chance = random.Random(seed)
    for _ in range(count):
        words = [("We", "O")]
        for _ in range(chance.randint(1, 4)):
            label = chance.choice(list(NAMES))
            names = chance.choices(NAMES[label], k=chance.randint(0, 2))
            words += [(name, f"{'I' if at else 'B'}-{label}") for at, name in enumerate(names)]
            words += [(word, "O") for word in chance.choices(PLAIN, k=chance.randint(1, 3))]
        yield words


def with_spans(words, gaps=(" ",), chance=random):
    text, spans = "", []
    for word, tag in words:
        text += (" " if tag[0] == "I" else chance.choice(gaps)) if text else ""
        if tag[0] == "B":
            spans.append([len(text), None, tag[2:]])
        text += word
        if tag != "O":
            spans[-1][1] = len(text)
    return text, spans


def expected_of(rows):
    return [(text, [(text[start:end], label) for start, end, label in spans]) for text, spans in rows]


UNITS = {
    "code points": len,
    "UTF-16": lambda text: len(text.encode("utf-16-le")) // 2,
    "bytes": lambda text: len(text.encode()),
    "CR LF as one": lambda text: len(text.replace("\r\n", "\n")),
    "UTF-16, CR LF as one": lambda text: len(text.replace("\r\n", "\n").encode("utf-16-le")) // 2,
}
ENDS = {"exclusive": (0, 0), "inclusive": (0, -1), "from 1": (1, 0), "from 1, exclusive": (1, 1)}
# From a text and its spans, each with its own text last.
RECORDS = {
    "lists": lambda text, spans: {"text": text, "label": [span[:3] for span in spans]},
    "the type first": lambda text, spans: {"body": text, "marks": [[t, s, e, own] for s, e, t, own in spans]},
    "Dataturks": lambda text, spans: {
        "content": text,
        "annotation": [{"label": [t], "points": [{"start": s, "end": e, "text": own}]} for s, e, t, own in spans],
    },
    "an offset and a length": lambda text, spans: {
        "doc": {"utterance": text, "lang": "en"},
        "found": [{"category": t, "offset": s, "length": e - s, "mention": own} for s, e, t, own in spans],
    },
    "other key names": lambda text, spans: {
        "uid": "a1",
        "sentence": text,
        "mentions": [{"charBegin": s, "charStop": e, "tokenStart": 0, "entityType": t} for s, e, t, _ in spans],
    },
    "pairs of offsets": lambda text, spans: {
        "passage": text,
        "entities": [{"type": t, "text": [own], "offsets": [[s, e]]} for s, e, t, own in spans],
    },
    "by type and text": lambda text, spans: {"text": text, "label": by_type(spans)},
    "a list for each key": lambda text, spans: {
        "text": text,
        "spans": {key: [span[at] for span in spans] for at, key in enumerate(["start", "end", "label"])},
    },
}


def by_type(spans):
    nested = {}
    for start, end, label, own in spans:
        nested.setdefault(label, {}).setdefault(own, []).append([start, end])
    return nested


def write_brat(folder, rows):
    for number, (text, spans) in enumerate(rows):
        save(folder / f"brat/{number:03}.txt", text.encode())
        lines = (f"T{at}\t{t} {s} {e}\t{own}\r\n" for at, (s, e, t, own) in enumerate(spans))
        save(folder / f"brat/{number:03}.ann", ("".join(lines) + "R1\tNear Arg1:T0 Arg2:T1\r\n").encode())
    save(folder / "brat/annotation.conf", b"[entities]\nPER\nLOC\n")
    return folder / "brat"


def write_span_rows(folder, rows):
    lines = [(number, text, *span) for number, (text, spans) in enumerate(rows) for span in spans or [("",) * 4]]
    return write_csv(folder / "rows.csv", [("doc", "document", "start", "end", "label", "text"), *lines])


def write_tuples(folder, rows):
    tuples = "".join(f"    {(text, {'entities': [tuple(span[:3]) for span in spans]})!r},\n" for text, spans in rows)
    return save(folder / "train.py", f"TRAIN_DATA = [\n{tuples}]\n".encode())


def write_a_file_each(folder, rows):
    for number, (text, spans) in enumerate(rows):
        result = [
            {"type": "labels", "value": {"start": s, "end": e, "text": own, "labels": [t]}} for s, e, t, own in spans
        ]
        record = {"id": number, "task": {"data": {"text": text}}, "result": result, "was_cancelled": False}
        save(folder / f"storage/{number:03}.json", json.dumps(record, indent=2).encode())
    return folder / "storage"


def as_json_lines(record):
    return lambda folder, rows: write_jsonl(folder / "rows.jsonl", (record(*row) for row in rows))


SPAN_LAYOUTS = {name: as_json_lines(record) for name, record in RECORDS.items()}
SPAN_LAYOUTS |= {
    "brat": write_brat,
    "a span a row": write_span_rows,
    "tuples": write_tuples,
    "files": write_a_file_each,
}


@pytest.mark.parametrize("layout", SPAN_LAYOUTS)
def test_random_spans_come_back_in_every_convention(tmp_path, layout):
    for seed, (unit, ends) in enumerate((unit, ends) for unit in UNITS for ends in ENDS):
        rows = [with_spans(words, [" ", " ", "\r\n"], random.Random(seed)) for words in sentences(seed, 12)]
        rows = list(dict(rows).items())
        count, (before, after) = UNITS[unit], ENDS[ends]
        written = [
            (text, [(count(text[:s]) + before, count(text[:e]) + after, t, text[s:e]) for s, e, t in spans])
            for text, spans in rows
        ]
        (folder := tmp_path / str(seed)).mkdir()
        reading = read(SPAN_LAYOUTS[layout](folder, written), task="ner")
        assert read_entities(reading) == expected_of(rows), (unit, ends, reading.errors)


def chinese_rows(endings, before=0, after=0):
    """Random characters, with a name before one of these endings."""
    chance = random.Random(0)

    def characters(least, most):
        return "".join(chr(0x4E00 + chance.randrange(2000)) for _ in range(chance.randint(least, most)))

    for _ in range(100):
        opening, name = characters(0, 4), characters(2, 3)
        ending = chance.choice(endings).format(characters(2, 6))
        span = [len(opening) + before, len(opening + name) + after, "PER"]
        yield {"text": opening + name + ending, "label": [span]}


@pytest.mark.parametrize(("ends", "edge"), [("inclusive", "last"), ("from 1", "first")])
def test_without_spaces_the_punctuation_shows_spans_that_are_off_by_one(tmp_path, ends, edge):
    path = write_jsonl(tmp_path / "rows.jsonl", chinese_rows(["\u3002", "\uff0c{}", "{}\u3002", "{}"], *ENDS[ends]))
    assert f"lack their {edge} character" in read(path, task="ner").errors
    assert not read(path, task="ner", offset_unit="code_points").errors


@pytest.mark.parametrize("endings", [["\u3002", "{}\u3002"], ["\u5417\uff1f", "\u5427\u3002", "\u4e86", "{}"]])
def test_right_spans_without_spaces_pass_even_if_only_particles_follow_them(tmp_path, endings):
    assert not read(write_jsonl(tmp_path / "rows.jsonl", chinese_rows(endings)), task="ner").errors


def test_spans_without_spaces_that_count_from_1_are_converted(tmp_path):
    endings = ["\u3002", "\uff0c{}", "{}\u3002", ""]
    right, shifted = (write_jsonl(tmp_path / f"{by}.jsonl", chinese_rows(endings, by, by)) for by in (0, 1))
    assert read_entities(read(shifted, task="ner")) == read_entities(read(right, task="ner"))


def test_entities_that_are_marked_inside_a_text_are_never_off_by_one(tmp_path):
    texts = [f"{chr(0x4E00 + row)}[\u5317\u4eac](CITY)\u7684\u5929\u6c14" for row in range(20)]
    reading = read(write_jsonl(tmp_path / "rows.jsonl", ({"text": text} for text in texts)), task="ner")
    assert [entities for _, entities in read_entities(reading)] == [[("\u5317\u4eac", "CITY")]] * 20


def doses(folder, value):
    rows = [{"text": f"Take {value}{unit} now", "label": [[5, 5 + len(value), "DOSE"]]} for unit in "gAVKWmls"]
    return write_jsonl(folder / "rows.jsonl", rows)


def test_a_number_before_a_unit_of_one_letter_is_not_taken_to_include_it(tmp_path):
    assert "set offset_unit to code_points" in read(doses(tmp_path, "25"), task="ner").errors


@pytest.mark.parametrize("value", ["25", "kilo"])
def test_with_offset_unit_no_span_is_moved_by_one(tmp_path, value):
    reading = read(doses(tmp_path, value), task="ner", offset_unit="code_points")
    assert [entities for _, entities in read_entities(reading)] == [[(value, "DOSE")]] * 8


def word_rows(rows, first_only=False, tag=str):
    return [
        ("" if first_only and at else f"Sentence: {number}", word, "NN", tag(own))
        for number, words in enumerate(rows)
        for at, (word, own) in enumerate(words)
    ]


def lines(rows, line, between="\n"):
    text = between.join(
        "".join(line(number, at, *pair) + "\n" for at, pair in enumerate(words)) for number, words in enumerate(rows)
    )
    return text.encode()


def in_pieces(words):
    """As transformers' examples align the tags with BERT's tokens."""
    pairs = [("[CLS]", -100)]
    for word, tag in words:
        pairs += [(word[:2], tag), (f"##{word[2:]}", -100)] if word.isalpha() and len(word) > 3 else [(word, tag)]
    return dict(zip(["tokens", "ner_tags"], zip(*pairs, ("[SEP]", -100), strict=True), strict=True))


def marked(words, style):
    text, spans = with_spans(words)
    for start, end, label in reversed(spans):
        text = text[:start] + style.format(text=text[start:end], label=label) + text[end:]
    return text


def cut_up(words):
    text, spans = with_spans(words)
    pieces, at = [], 0
    for start, end, label in spans:
        pieces += [{"text": text[at:start]}, {"text": text[start:end], "entity": label}]
        at = end
    return [*pieces, {"text": text[at:]}]


def counting_words(words):
    text, spans = with_spans(words)
    entities = [
        {"start": first, "stop": last, "entity": label, "text": text[start:end]}
        for (first, last, label), (start, end, _) in zip(token_spans(words, 1), spans, strict=True)
    ]
    return {"text": text, "entities": entities}


def token_spans(words, extra):
    starts = [at for at, (_, tag) in enumerate(words) if tag[0] == "B"]
    ends = [next(at for at in range(start + 1, len(words)) if words[at][1][0] != "I") for start in starts]
    return [[start, end - extra, words[start][1][2:]] for start, end in zip(starts, ends, strict=True)]


HEADER = ("Sentence #", "Word", "POS", "Tag")
TAG_LAYOUTS = {
    "a word a row": lambda at, rows: write_csv(at / "a.csv", [HEADER, *word_rows(rows)]),
    "an id in the first row": lambda at, rows: write_csv(at / "a.csv", [HEADER, *word_rows(rows, True)]),
    "no prefixes": lambda at, rows: write_csv(
        at / "a.csv", [HEADER, *word_rows(rows, True, lambda tag: tag[2:] or "O")]
    ),
    "empty for O": lambda at, rows: write_csv(
        at / "a.csv", [HEADER, *word_rows(rows, tag=lambda tag: tag.strip("O") and tag)]
    ),
    "unknown names": lambda at, rows: write_csv(at / "a.csv", [("satz", "wort", "art", "klasse"), *word_rows(rows)]),
    "tabs": lambda at, rows: save(at / "a.tsv", "\n".join(map("\t".join, [HEADER, *word_rows(rows, True)])).encode()),
    "empty rows": lambda at, rows: save(
        at / "a.csv", b"token,ner\n" + lines(rows, lambda n, i, w, t: f"{w},{t}", ",\n")
    ),
    "words are counted": lambda at, rows: save(
        at / "a.csv", b"i,form,bio\n" + lines(rows, lambda n, i, w, t: f"{i},{w},{t}", "")
    ),
    "JSON words": lambda at, rows: write_jsonl(
        at / "a.jsonl", (dict(zip(HEADER, row, strict=True)) for row in word_rows(rows))
    ),
    "ids and no header": lambda at, rows: save(at / "a.tsv", lines(rows, lambda n, i, w, t: f"{n}\t{w}\t{t}", "")),
    "colons": lambda at, rows: save(at / "a.conll", lines(rows, lambda n, i, w, t: f"{w} {t.replace('-', ':')}")),
    "CoNLL-U": lambda at, rows: save(
        at / "a.conllu",
        lines(
            rows,
            lambda n, i, w, t: (
                ("" if i else "# sent_id = 1\n1-2\tx" + "\t_" * 8 + "\n")
                + f"{i + 1}\t{w}\tx\tX\t_\tPerson=3\t0\tdep\t_\t{'_' if t == 'O' else f'SpaceAfter=No|NER={t}'}"
            ),
        ),
    ),
    "unknown lists": lambda at, rows: write_jsonl(
        at / "a.jsonl",
        ({"pos": ["NN"] * len(words), "seq": [w for w, _ in words], "y": [t for _, t in words]} for words in rows),
    ),
    "null for O": lambda at, rows: write_jsonl(
        at / "a.jsonl",
        (
            {"tokens": [w for w, _ in words], "tags": [float("nan") if t == "O" else t for _, t in words]}
            for words in rows
        ),
    ),
    "pairs": lambda at, rows: write_jsonl(at / "a.jsonl", ({"id": 1, "sentence": words} for words in rows)),
    "objects": lambda at, rows: write_jsonl(
        at / "a.jsonl", ({"tokens": [{"form": w, "ne": t} for w, t in words]} for words in rows)
    ),
    "pieces": lambda at, rows: write_jsonl(at / "a.jsonl", map(in_pieces, rows)),
    "spans of tokens": lambda at, rows: write_jsonl(
        at / "a.jsonl",
        ({"id": "0" * 99, "tokens": [w for w, _ in words], "ner": token_spans(words, 1)} for words in rows),
    ),
    "a text in pieces": lambda at, rows: write_jsonl(at / "a.jsonl", ({"data": cut_up(words)} for words in rows)),
    "spans beside tokens and a text": lambda at, rows: write_jsonl(
        at / "a.jsonl",
        (
            {"id": "0" * 99, "full": text, "tokens": text.split(), "spans": spans}
            for text, spans in map(with_spans, rows)
        ),
    ),
    "spans that count words": lambda at, rows: write_jsonl(at / "a.jsonl", map(counting_words, rows)),
    "brackets": lambda at, rows: save(
        at / "a.txt", "\n".join(marked(words, "[{text}]({label})") for words in rows).encode()
    ),
    "XML": lambda at, rows: write_csv(
        at / "a.csv", [("id", "note"), *((1, marked(w, "<{label}>{text}</{label}>")) for w in rows)]
    ),
}


@pytest.mark.parametrize("layout", TAG_LAYOUTS)
def test_random_tags_come_back(tmp_path, layout):
    for seed in range(3):
        rows = list(sentences(seed))
        reading = read(TAG_LAYOUTS[layout](tmp_path, rows), task="ner")
        assert read_entities(reading) == expected_of(map(with_spans, rows)), reading.errors


def test_a_word_a_row_is_predicted_as_sentences(tmp_path):
    rows = list(sentences(0))
    part = Part("a.csv", write_csv(tmp_path / "a.csv", [HEADER[:2], *(row[:2] for row in word_rows(rows, True))]))
    table = whole_table(TASKS["ner"].read_inputs(part, ["text"], Settings(task="ner"), Findings(), None))
    assert table.cells["text"].to_pylist() == [with_spans(words)[0] for words in rows]


def test_a_hashtag_may_open_a_sentence(tmp_path):
    path = save(tmp_path / "a.conll", b"# a comment\n#Paris LOC\nis O\nbig O\n\nAnn PER\nleft O\n")
    assert read_entities(read(path, task="ner"))[0] == ("#Paris is big", [("#Paris", "LOC")])


def test_several_people_give_the_entities_that_most_of_them_marked(tmp_path):
    ann, rome = [0, 3, "PER"], [9, 13, "LOC"]
    votes = [[[ann, rome], [ann], [ann, rome]], [[ann], [], []], [[ann, rome], [ann]], [[rome]]]
    records = (
        {
            "text": f"Ann left Rome {'!' * row}",
            "annotations": [{"user": at, "spans": own} for at, own in enumerate(people)],
        }
        for row, people in enumerate(votes)
    )
    reading = read(write_jsonl(tmp_path / "a.jsonl", records), task="ner")
    assert [spans for _, spans in read_entities(reading)] == [[("Ann", "PER"), ("Rome", "LOC")], [], [("Rome", "LOC")]]
    assert "are tied in 1 row (3)" in reading.warnings and "is empty" not in reading.warnings
    agreement = reading.dataset.label_sets[""].agreement
    assert (agreement.rows, agreement.ties, agreement.share) == (3, 1, (8 + 0 + 2) / (10 + 2 + 3))


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("a.ann", "T1\tPER 0 3\tAnn\n", "Give the folder"),
        ("a.tsv", "#FORMAT=WebAnno TSV 3.3\n\n1-1\t0-3\tAnn\tPER\n", "as CoNLL 2002"),
        ("a.txt", "123|t|Ann left\n123|a|Rome\n123\t0\t3\tAnn\tPER\n", "PubTator"),
        ("a.txt", "[('Ann left', {'entities': [(0, len('Ann'), 'PER')]})]", "without running it"),
        ("a.jsonl", '{"text": "Ann left", "entities": [{"text": "Ann", "type": "PER"}]}\n', "no offsets"),
        ("a.json", '{"lang": "en", "intents": {"go": {"says": [{"text": "Ann left"}]}}}', "as JSON Lines"),
        ("a.csv", "word,tag\nAnn,B-PER\nLee,I-PER\nleft,O\n", "nothing shows where a sentence ends"),
        ("a.jsonl", '{"text": "Annabel left", "label": [[3, 10, "PER"]]}\n' * 5, "begin inside a word"),
    ],
)
def test_what_is_not_read_gets_one_error_with_the_way_on(tmp_path, name, content, phrase):
    (error,) = read(save(tmp_path / name, content.encode()), task="ner").findings.errors
    assert phrase in error.message and "Ann" not in error.message.replace("WebAnno", "")
