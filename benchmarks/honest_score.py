"""How often a job's interval holds its test score, although the same 300 rows also choose the model and the shift.

Each draw follows a job with `epochs` 0, through the product's own rules, on features that are computed once.
"""

import numpy as np
import torch
from running import print_header, read_rows
from sklearn.model_selection import StratifiedKFold
from transformers import AutoModel, AutoTokenizer

from bertsmith.data.rows import LabelSet
from bertsmith.planning.shortlist import DEPTHS, ENCODERS
from bertsmith.settings.schema import Conventions
from bertsmith.tasks.classification.calibration import CalibrationOptions, cross_fit, fit_decisions
from bertsmith.tasks.classification.metrics import MACRO_F1, tally_of
from bertsmith.tasks.classification.postprocessing import postprocess
from bertsmith.tasks.classification.probe import probe_penalty
from bertsmith.tasks.supervised.logistic import fit_and_predict
from bertsmith.training.model_choice import cheapest_within_noise

TRAINING_ROWS, FOLDS, MAX_TOKENS = 300, 5, 128
DRAWS = 20  # from each set


@torch.no_grad()
def encode(name, texts):
    """The mean of each text's tokens, by depth."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    depths = [round(share * model.config.num_hidden_layers) for share in DEPTHS]
    prompt = "query: " if "e5" in name else ""
    features = torch.zeros(len(depths), len(texts), model.config.hidden_size)
    for rows in torch.tensor([len(text) for text in texts]).argsort().split(16):
        batch = [prompt + texts[row] for row in rows]
        inputs = tokenizer(batch, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        states = model(**inputs, output_hidden_states=True).hidden_states
        mask = inputs["attention_mask"][..., None]
        features[:, rows] = torch.stack([(states[depth] * mask).sum(1) / mask.sum(1) for depth in depths])
    return list(zip(depths, torch.nn.functional.layer_norm(features, features.shape[2:]), strict=True))


def probe(features, labels, fitted, scored):
    classes = labels.max() + 1
    targets = torch.from_numpy(labels[fitted])
    label_set = LabelSet(tuple(map(str, range(classes))), multi_label=False)
    penalty = probe_penalty(len(fitted), label_set, is_embedding=True, conventions=Conventions())

    def loss_of(block, logits):
        return torch.nn.functional.cross_entropy(logits, targets[block], reduction="sum")

    return fit_and_predict(features[fitted], loss_of, classes, penalty, features[scored]).numpy()


def draw(candidates, labels, seed):
    """The score without nesting, the reported score with its interval, and the test score."""
    train, test = np.split(np.random.default_rng(seed).permutation(len(labels)), [TRAINING_ROWS])
    targets = np.eye(labels.max() + 1)[labels]
    own, no_distances = targets[train], np.zeros(len(train))
    options = CalibrationOptions(False, None, calibrates=True, class_counts=tuple(own.sum(axis=0)))
    depths, features = zip(*candidates, strict=True)

    folds = np.zeros(len(train), int)
    logits = np.zeros((len(candidates), *own.shape))
    for fold, (fitted, scored) in enumerate(StratifiedKFold(FOLDS).split(train, labels[train])):
        folds[scored] = fold
        logits[:, scored] = [probe(each, labels, train[fitted], train[scored]) for each in features]

    def tally(out_of_fold):
        return tally_of(own > 0, cross_fit(options, out_of_fold, no_distances, own).chosen)

    tallies = [tally(each) for each in logits]
    chosen = cheapest_within_noise(MACRO_F1, tallies, depths)
    without = [cheapest_within_noise(MACRO_F1, [each[folds != k] for each in tallies], depths) for k in range(FOLDS)]
    nested = tally(logits[np.take(without, folds), np.arange(len(train))])

    decisions = fit_decisions(options, logits[chosen], no_distances, own)
    served = postprocess(decisions, False, probe(features[chosen], labels, train, test), np.zeros(len(test)))
    on_test = MACRO_F1.value(tally_of(targets[test] > 0, served.chosen))
    return MACRO_F1.value(tallies[chosen]), MACRO_F1.value(nested), *MACRO_F1.interval(nested), on_test


def show(name, draws):
    plain, reported, low, high, test = np.transpose(draws)
    held = ((low <= test) & (test <= high)).sum()
    means = " | ".join(f"{100 * each.mean():.1f}" for each in (plain, reported, test, high - low))
    print(f"| {name} | {held} of {len(draws)} | {(test < low).sum()} | {means} |", flush=True)


def coverage(options, _):
    print_header("Data", "Held", "Test below", "Not nested", "Reported", "Test", "Width")
    every = []
    for name in options.sets:
        paths = [options.data / "small" / name / file for file in ("train.csv", "test.csv")]
        label_of = dict(row for path in paths for row in read_rows(path, "text", "label"))
        candidates = [each for encoder in ENCODERS for each in encode(encoder, list(label_of))]
        ids = np.unique(list(label_of.values()), return_inverse=True)[1]
        draws = [draw(candidates, ids, seed) for seed in range(DRAWS)]
        show(name, draws)
        every += draws
    show("All", every)
