"""Real files, told only which columns to use, give the counts that were published with them."""

import csv

import pytest

from bertsmith.data.formats import read_part
from bertsmith.data.sources import Part
from bertsmith.errors import Findings
from bertsmith.settings.schema import Settings
from support.data import public_data, read_json
from support.reading import read

ETHOS = {"violence": 142, "directed_vs_generalized": 135, "gender": 86, "race": 76, "national_origin": 74}
ETHOS |= {"disability": 53, "religion": 81, "sexual_orientation": 73}
TOXIC = {"toxic": 92, "severe_toxic": 12, "obscene": 48, "threat": 5, "insult": 48, "identity_hate": 10}
PAIR = ["sentence1", "sentence2"]

# File, text_col, label_col, rows, labels, and the counts of some or all of them.
FILES = [
    ("wild/spam.csv", "v2", "v1", 5572, 2, {"ham": 4825, "spam": 747}),
    ("wild/sms.tsv", "1", "0", 5574, 2, {"ham": 4827, "spam": 747}),
    ("wild/wikipedia-detox-250-line-data.tsv", "SentimentText", "Sentiment", 249, 2, {"1": 157, "0": 92}),
    ("wild/corefx-issues-train.tsv", ["Title", "Description"], "Area", 1615, 22, {"area-System.Net": 477}),
    ("wild/Ethos_Dataset_Binary.csv", "comment", "isHate", 998, 1, {"isHate": 433}),
    ("wild/Ethos_Dataset_Multi_Label.csv", "comment", list(ETHOS), 433, 8, ETHOS),
    ("wild/dataset_tweet_sentiment_opini_film.csv", "Text Tweet", "Sentiment", 200, 2, {"negative": 100}),
    ("wild/weather_data_train.csv", "0", "1", 50, 2, {"conditions": 26, "temperature": 24}),
    ("wild/powerplay11_train.csv", "sentence", "label", 471, 57, {"CHAT_WITH_AN_AGENT": 42}),
    ("wild/annotated_github-issues-DOCUMENTATION-textcat.jsonl", "text", "answer", 830, 3, {"accept": 261}),
    ("wild/development.xlsx", "Text", "Category", 295, 2, {"True": 153, "Fake": 142}),
    ("wild/output.manifest", "source", "cutomDocClassification", 90, 2, {"optimism": 57, "anger": 53}),
    ("fast-bert-samples/imdb_movie_reviews/val_sample.csv", "text", "label", 50, 2, {"0": 32, "1": 18}),
    ("fast-bert-samples/multi_label_toxic_comments/train_sample.csv", "comment_text", list(TOXIC), 1000, 6, TOXIC),
    ("banking77/train.csv", "text", "category", 10_003, 77, {}),
    ("banking77/test.csv", "text", "category", 3080, 77, {"card_arrival": 40}),
    ("clinc150/data_full.json", "0", "1", 15_000, 150, {}),
    ("clinc150/data_full.json#test+oos_test", "0", "1", 5500, 151, {"oos": 1000}),
    ("bbc-news/bbc_news_train.csv", "Text", "Category", 1490, 5, {"sport": 346, "tech": 261}),
    ("clothing-reviews/val.csv", ["Title", "Review Text", "Rating"], "Recommended IND", 2349, 2, {"1": 1924}),
    ("snli-sample/train.tsv", PAIR, "gold_label", 1666, 3, {"entailment": 562, "neutral": 554}),
    ("jnli/valid-v1.3.json", PAIR, "label", 2434, 3, {"neutral": 1350, "entailment": 349}),
    ("waimai-10k/waimai_10k.csv", "review", "label", 11_987, 2, {"0": 7987, "1": 4000}),
]


@pytest.mark.parametrize(("name", "text", "label", "rows", "labels", "counts"), FILES, ids=[case[0] for case in FILES])
def test_counts(name, text, label, rows, labels, counts):
    folder, _, file = name.rpartition("/")
    result = read(public_data(folder) / file, text_col=text, label_col=label)
    found = dict(zip(result.labels, result.dataset.splits["train"].label_counts.tolist(), strict=False))
    assert (len(result.texts()), len(found)) == (rows, labels)
    assert counts.items() <= found.items()


def test_goemotions_ids_index_the_label_file():
    result = read(
        public_data("goemotions"), text_col="0", label_col="1", label_file="emotions.txt", test_file="test.tsv"
    )
    assert len(result.labels) == 28
    assert result.classes("val")[:2] == ["neutral", "approval+neutral"]
    sizes = {
        split: (len(rows), (rows.positives.sum(axis=1) > 1).sum()) for split, rows in result.dataset.splits.items()
    }
    assert sizes == {"train": (43_410, 7102), "val": (5426, 878), "test": (5427, 837)}


def test_csv_spectrum():
    folder = public_data("csv-spectrum")
    paths = sorted(folder.glob("csvs/*.csv"))
    assert len(paths) == 12
    for path in paths:
        expected = read_json(folder / f"json/{path.stem}.json")
        if path.stem == "location_coordinates":  # its published JSON is of another row
            expected = list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))
        names, findings = list(expected[0]), Findings()
        table = read_part(Part(path.name, path), "train", Settings(text_col=names, label_col=names[0]), findings)
        cells = zip(*(table.cells[name].to_pylist() for name in names), strict=True)
        assert [dict(zip(names, row, strict=True)) for row in cells] == expected, path.name
        assert not findings.errors
