"""BigBird, whose attention is sparse for long texts and full for short ones."""

import random

import pytest
import torch
import transformers

from bertsmith import Predictor
from support.data import FILLER, LABELS, messages, read_csv, val_scores, write_messages
from support.running import run
from support.tiny import SIZES, make_tokenizer


@pytest.fixture(scope="module")
def bigbird(tmp_path_factory):
    """Its attention is sparse from 29 tokens."""
    folder, tokenizer = tmp_path_factory.mktemp("bigbird"), make_tokenizer("bert")
    shape = {"vocab_size": len(tokenizer), "block_size": 4, "num_random_blocks": 1, "max_position_embeddings": 128}
    config = transformers.BigBirdConfig(
        **SIZES, **shape, sep_token_id=3, initializer_range=0.2, id2label=dict(enumerate(LABELS))
    )
    torch.manual_seed(0)
    transformers.BigBirdForSequenceClassification(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def alone(folder, text):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    scores = model(**make_tokenizer("bert")(text, return_tensors="pt")).logits[0].softmax(0).tolist()
    return pytest.approx(dict(zip(LABELS, scores, strict=True)), abs=1e-5)


def test_a_text_scores_the_same_whatever_came_before_or_beside_it(bigbird):
    texts = [" ".join(random.Random(words).choices(FILLER, k=words)) for words in (70, 3, 70, 26, 27, 61, 69)]
    predictor, expected = Predictor(bigbird), [alone(bigbird, text) for text in texts]
    assert [predictor.predict(text)["scores"] for text in texts] == expected
    assert [each["scores"] for each in predictor.predict(texts)] == expected


@pytest.mark.slow
def test_it_trains_on_long_and_short_texts_together(bigbird, tmp_path, out):
    path = write_messages(tmp_path / "rows.csv", messages(60, longest=60))
    run("train", path, out=out, model_name=bigbird, epochs=1, folds=0, gradient_checkpointing=True).ok()
    texts = [row["text"] for row in read_csv(out / "results/val_predictions.csv")]
    predictor = Predictor(out)
    assert [predictor.predict(text)["scores"] for text in texts] == [
        pytest.approx(row, abs=1e-4) for row in val_scores(out)
    ]
