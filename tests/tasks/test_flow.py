"""The parts of the supervised flow that no one task shows: several heads, and the rules of the verdict."""

import numpy as np
import pytest
import torch
import transformers

from bertsmith.data.featurizer import Featurizer
from bertsmith.data.rows import Example
from bertsmith.data.store import Tokens
from bertsmith.models.classifier import Classifier
from bertsmith.models.engine import ColumnLayer
from bertsmith.models.manifest import Manifest
from bertsmith.models.torch_engine import TorchEngine
from bertsmith.tasks.classification.answers import ClassAnswers
from bertsmith.tasks.classification.metrics import MACRO_F1, tally_of
from bertsmith.tasks.regression.answers import ValueAnswers
from bertsmith.tasks.supervised.answers import spans_of
from bertsmith.tasks.supervised.metrics import Score
from bertsmith.tasks.supervised.pipeline import SupervisedPipeline
from bertsmith.tasks.supervised.verdict import Verdict
from support.data import LABELS, messages, read_json, write_numbers
from support.running import run
from support.tiny import make_config, make_tokenizer


def test_two_heads_share_a_pass_and_prediction_pools_them_as_training_does():
    manifest = Manifest(labels=LABELS, max_seq_length=8, long_text="windows", max_windows=9)
    heads = [ValueAnswers(manifest), ClassAnswers(manifest)]
    model = transformers.AutoModelForSequenceClassification.from_config(make_config("bert", num_labels=4))
    pooling = [(span, head.window_pooling) for span, head in zip(spans_of(heads), heads, strict=True)]
    network = Classifier(model, None, 2, pooling).eval()
    torch.nn.init.normal_(network.columns.weight)
    columns = ColumnLayer(*(each.detach().numpy() for each in network.columns.parameters()))
    featurize = Featurizer(make_tokenizer("bert"), manifest)
    pipeline = SupervisedPipeline(manifest, featurize, TorchEngine(network, with_features=False), heads, columns)

    texts = featurize([Example(text) for text, _ in messages(6)]).tokens(np.arange(6))
    tokens = Tokens(texts.token_ids, None, texts.window_lengths, [np.array([1])] * 6, np.arange(6.0)[:, None])
    values, classes = pipeline.outputs(tokens)
    assert values.logits.shape == (6, 1) and max(map(len, tokens.window_lengths)) > 1
    assert np.hstack([values.logits, classes.logits]) == pytest.approx(network(tokens).detach().numpy(), abs=1e-5)


def test_a_baseline_is_judged_row_for_row():
    """It makes all of the model's mistakes and twelve more, which two separate intervals would not show."""
    rows = np.arange(300)

    def score(mistakes):
        truth = rows % 2 == 0
        chosen = truth ^ (rows < mistakes)
        tally = tally_of(np.stack([truth, ~truth], axis=1), np.stack([chosen, ~chosen], axis=1))
        return Score(tally, MACRO_F1.figures(tally))

    verdict = Verdict(MACRO_F1, "test", 0, score(90), MACRO_F1.interval(score(90).tally))
    verdict = verdict.with_baselines({"majority": score(102), "tfidf": score(91)})
    assert verdict.interval[0] < verdict.baselines["majority"].figures["f1_macro"]
    assert verdict.within_noise == ("tfidf",) and not verdict.unbeaten


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "split"), [(29, "val"), (30, "test")])
def test_the_headline_is_on_the_test_rows_once_there_are_thirty(tmp_path, out, bert, rows, split):
    for seed, (name, count) in enumerate({"train": 30, "val": 60, "test": rows}.items()):
        write_numbers(tmp_path / f"data/{name}.csv", count, seed, longest=30)
    run("train", tmp_path / "data", out=out, task="regression", model_name=bert, test_file="test.csv", epochs=0).ok()
    assert read_json(out / "results/metrics.json")["verdict"]["split"] == split
