"""From no labels to a model: the labels' names, the first to_label.csv, a teacher's labels, and a large pool."""

import csv
import random

from running import MINILM, print_header, read_metrics, read_rows, run_bertsmith, write_rows

BUDGET, TRUE_LABELS, TEACHER_ROWS = 300, 150, 200
POOL_SIZES = (100_000, 1_000_000)


def banking77_loop(options, folder):
    train, test = (read_rows(options.data / f"banking77/{name}.csv", "text", "category") for name in ("train", "test"))
    _loop(train, test, read_rows(options.data / "banking77-weak/weak.csv", "text", "label"), folder)


def clothing_loop(options, folder):
    """Reviews' titles. The pool is the validation file, and the teacher a linear SVM on TF-IDF, as BANKING77's is."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    def named(rows):
        return [(text, "positive" if label == "1" else "negative") for text, label in rows if text]

    train = named(read_rows(options.data / "clothing-reviews/val.csv", "Title", "Recommended IND"))
    others = named(read_rows(options.data / "clothing-reviews/test.csv", "Title", "Recommended IND"))
    teacher = make_pipeline(TfidfVectorizer(), LinearSVC(class_weight="balanced", random_state=0))
    teacher.fit(*zip(*others[:TEACHER_ROWS], strict=True))
    texts, test = [text for text, _ in train], others[TEACHER_ROWS:]
    print(f"The teacher's test accuracy is {teacher.score(*zip(*test, strict=True)):.1%}.")
    _loop(train, test, list(zip(texts, teacher.predict(texts), strict=True)), folder)


def _loop(train, test, weak, folder):
    (folder / "labels.csv").write_text("\n".join(sorted({label for _, label in train})), encoding="utf-8")
    pool = write_rows(folder / "pool.csv", [(text, "") for text, _ in train])
    job = {"label_file": folder / "labels.csv", "test_file": write_rows(folder / "test.csv", test)}
    print_header("Given", "Test accuracy", "Macro F1", "Cross-validated accuracy", "Model", "Seconds")

    def report(name, data, out, **settings):
        log = run_bertsmith(data, out=folder / out, **job, **settings)
        scores = read_metrics(folder / out)
        val = f"{scores['val']['accuracy']:.1%}" if scores["val"] else "none"
        test = f"{scores['test']['accuracy']:.1%} | {scores['test']['f1_macro']:.1%}"
        print(f"| {name} | {test} | {val} | {log.model} | {log.seconds:.0f} |", flush=True)

    report("The names and the pool", pool, "names", label_budget=BUDGET)
    filled = _filled_in(folder / "names/results/to_label.csv", train, folder / "filled.csv")
    report(f"The {BUDGET} rows of to_label.csv, and the pool", filled, "labelled", unlabelled_file=pool)
    people = write_rows(folder / "people.csv", random.Random(0).sample(train, TRUE_LABELS))
    report(f"Weak labels, and {TRUE_LABELS} true ones", people, "weak", weak_file=write_rows(folder / "weak.csv", weak))


def _filled_in(to_label, train, path):
    """With the data set's own labels, in place of a person's."""
    with to_label.open(newline="", encoding="utf-8") as file:
        lines = list(csv.DictReader(file))
    label_of = {text.strip(): label for text, label in train}
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, lines[0])
        writer.writeheader()
        for line in lines:
            text = line["text"].strip()
            writer.writerow(line | {"label": label_of.get(text) or label_of[text.removeprefix("'")]})
    return path


def large_pool(options, folder):
    """BANKING77's texts, each many times over with another number."""
    train = read_rows(options.data / "banking77/train.csv", "text", "category")
    (folder / "labels.csv").write_text("\n".join(sorted({label for _, label in train})), encoding="utf-8")
    print_header("Texts", "Seconds", "Peak MB")
    for size in POOL_SIZES:
        pool = write_rows(folder / "pool.csv", ((f"{train[at % len(train)][0]} {at}", "") for at in range(size)))
        log = run_bertsmith(pool, label_file=folder / "labels.csv", model_name=MINILM)
        print(f"| {size:,} | {log.seconds:.0f} | {log.peak_mb:,.0f} |", flush=True)
