"""Test macro F1 from a few hundred rows of five kinds of text, with what the job and its model cost."""

import time
from itertools import product

from running import print_header, read_metrics, read_rows, run_bertsmith


def small(options, folder):
    print_header("Data", "Seed", "Model", "Test", "Cross-validated", "TF-IDF", "Seconds", "Predictions a second")
    for name, seed in product(options.sets, options.seeds):
        data, out = options.data / "small" / name, folder / f"{name}-{seed}"
        log = run_bertsmith(data, out=out, test_file="test.csv", random_state=seed)
        metrics = read_metrics(out)
        scores = (metrics["test"], metrics["val"], metrics["verdict"]["baselines"]["tfidf"])
        f1 = " | ".join(f"{100 * each['f1_macro']:.1f}" for each in scores)
        speed = _rows_per_second(out / "model", [text for text, _ in read_rows(data / "test.csv", "text", "label")])
        print(f"| {name} | {seed} | {log.model} | {f1} | {log.seconds:.0f} | {speed:.0f} |", flush=True)


def _rows_per_second(model, texts):
    from bertsmith import Predictor

    predictor = Predictor(model)
    predictor.predict(texts[:8])
    start = time.perf_counter()
    predictor.predict(texts)
    return len(texts) / (time.perf_counter() - start)
