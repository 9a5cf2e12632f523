"""Pairs of texts with every default: entailment on a sample of SNLI, and similarity on STS-B."""

import random

from running import read_metrics, read_rows, run_bertsmith

DRAWS = 200


def snli(options, folder):
    columns = {"text_col": "sentence1", "text_pair_col": "sentence2", "label_col": "gold_label"}
    log = run_bertsmith(options.data / "snli-sample", out=folder, test_file="test.tsv", **columns)
    verdict = read_metrics(folder)["verdict"]
    ours, tfidf = verdict["model"]["accuracy"], verdict["baselines"]["tfidf"]["accuracy"]
    print(f"\nSNLI: {log.model}, in {log.seconds:.0f} s. Test accuracy {ours:.1%}, TF-IDF {tfidf:.1%}", flush=True)


def stsb(options, folder):
    files = {"train_file": "stsb-en-train.csv", "val_file": "stsb-en-dev.csv", "test_file": "stsb-en-test.csv"}
    columns = {"text_col": 0, "text_pair_col": 1, "label_col": 2}
    log = run_bertsmith(options.data / "stsb", out=folder, task="regression", **columns, **files)
    metrics = read_metrics(folder)
    test, tfidf = metrics["test"], metrics["verdict"]["baselines"]["tfidf"]
    print(f"\nSTS-B: {log.model}, in {log.seconds:.0f} s. Validation Spearman {metrics['val']['spearman']:.4f}")
    print(f"Test Spearman {test['spearman']:.4f}, TF-IDF {tfidf['spearman']:.3f}, coverage {test['coverage']:.1%}")
    _show_coverage(folder / "results/val_predictions.csv")


def _show_coverage(predictions):
    """Of an interval that is set on half of the validation rows, and tried on the rest."""
    from bertsmith.tasks.regression.scorer import interval_margin

    errors = [abs(float(truth) - float(value)) for truth, value in read_rows(predictions, "ground_truth", "predicted")]
    rng, shares = random.Random(0), []
    for _ in range(DRAWS):
        rng.shuffle(errors)
        margin = interval_margin(errors[::2])
        shares.append(sum(error <= margin for error in errors[1::2]) / len(errors[1::2]))
    within = sum(0.87 <= share <= 0.93 for share in shares)
    print(f"Coverage of the other half: {sum(shares) / DRAWS:.1%}; {within} of {DRAWS} in 87-93%", flush=True)
