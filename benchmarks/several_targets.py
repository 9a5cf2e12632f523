"""One model with several targets, beside a model for each."""

import csv
import json
import time
from statistics import median

from running import print_header, read_metrics, run_bertsmith

CLOTHING = {"Department Name": "classification", "Class Name": "classification", "Rating": "regression"}
TEXT = ["Title", "Review Text"]
TIMED_ROWS, TURNS = 300, 5


def clothing_targets(options, folder):
    """Trains on the set's validation file, to suit a CPU."""
    data = options.data / "clothing-reviews"
    job = {"text_col": json.dumps(TEXT), "test_file": data / "test.csv"}
    _compare(data / "val.csv", CLOTHING, job, folder)

    def pairs(rows, suffix=""):
        return {(row[f"Department Name{suffix}"], row[f"Class Name{suffix}"]) for row in rows}

    answered = pairs(_records(folder / "joint/results/test_result.csv"), "/predicted")
    print(
        f"\nPairs of department and class that no training row has: {len(answered - pairs(_records(data / 'val.csv')))}"
    )

    # The same encoder, since the jobs may have chosen different ones.
    chosen = json.loads((folder / "joint/model/model_config.json").read_text(encoding="utf-8"))
    one = {"model_name": chosen["model_name"], "layers": chosen["layers"], "epochs": 0, "label_col": "Class Name"}
    few = [[row[column] for column in (*TEXT, "Class Name")] for row in _records(data / "val.csv")[:100]]
    with (folder / "few.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([(*TEXT, "Class Name"), *few])
    run_bertsmith(folder / "few.csv", out=folder / "timed", text_col=json.dumps(TEXT), folds=0, **one)
    joint, alone = _seconds([folder / "joint", folder / "timed"], _records(data / "test.csv")[:TIMED_ROWS])
    print(f"Predicting three targets takes {joint / alone:.2f} times as long as one.", flush=True)


def clinc_targets(options, folder):
    data = options.data / "clinc150"
    splits = json.loads((data / "data_full.json").read_text(encoding="utf-8"))
    domains = json.loads((data / "domains.json").read_text(encoding="utf-8"))
    domain_of = {intent: domain for domain, intents in domains.items() for intent in intents}
    (folder / "data").mkdir(exist_ok=True)
    for split in ("train", "val", "test"):
        rows = [(text, intent, domain_of[intent]) for text, intent in splits[split]]
        with (folder / f"data/{split}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "intent", "domain"), *rows])
    targets = dict.fromkeys(("intent", "domain"), "classification")
    _compare(folder / "data", targets, {"test_file": "test.csv"}, folder, elsewhere={"intent": "`--runs clinc150`"})


def _compare(data, targets, job, folder, elsewhere=()):
    """`elsewhere` names the run that trains a column alone, if there is one."""
    log = run_bertsmith(data, out=folder / "joint", targets=json.dumps(targets), **job)
    metrics = read_metrics(folder / "joint")
    together = metrics["targets"]
    print_header("Target", f"Together: {log.model}", "Alone", "Its model")
    for number, (column, task) in enumerate(targets.items()):
        if column in elsewhere:
            print(f"| {column} | {_score(together[column])} | {elsewhere[column]} | |", flush=True)
            continue
        out = folder / f"alone-{number}"
        model = _best_for(column, task, metrics["candidates"])
        run_bertsmith(data, out=out, task=task, label_col=column, **model, **job)
        alone = f"{model['model_name']}, {model['layers']} layers"
        print(f"| {column} | {_score(together[column])} | {_score(read_metrics(out))} | {alone} |", flush=True)


def _best_for(column, task, candidates):
    """The settings of the candidate whose probe suited this column best, so that it need not be chosen again."""
    from bertsmith.planning.shortlist import TRAINED_LAYERS

    key, sign = (f"{column}/rmse", -1) if task == "regression" else (f"{column}/f1_macro", 1)
    best = max(candidates, key=lambda each: sign * each["val"][key])
    frozen = max(0, best["layers"] - TRAINED_LAYERS)
    return {"model_name": best["model"], "layers": best["layers"], "frozen_layers": frozen}


def _score(metrics):
    verdict = metrics["verdict"]
    low, high = verdict["interval"]
    score = f"{verdict['metric']} {verdict['model'][verdict['metric']]:.3f} ({low:.3f} to {high:.3f})"
    accuracy = verdict["model"].get("accuracy")
    return f"{score}, accuracy {accuracy:.2%}" if accuracy else score


def _records(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _seconds(models, rows):
    """The models take turns."""
    from bertsmith import Predictor

    inputs = [{column: row[column] for column in TEXT} for row in rows]
    times = {Predictor(model): [] for model in models}
    for _ in range(TURNS):
        for predictor, own in times.items():
            start = time.perf_counter()
            predictor.predict(inputs)
            own.append(time.perf_counter() - start)
    return [median(own) for own in times.values()]
