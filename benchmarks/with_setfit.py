"""SetFit on a short schedule, for accuracy.py. It runs in an environment of its own."""

import argparse
from pathlib import Path

from datasets import Dataset
from running import read_rows
from setfit import SetFitModel, Trainer, TrainingArguments
from sklearn.metrics import accuracy_score


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    for name in ("--test", "--model", "--out"):
        parser.add_argument(name, required=True)
    options = parser.parse_args()
    train, test = (
        Dataset.from_list([{"text": text, "label": label} for text, label in read_rows(Path(path), "text", "label")])
        for path in (options.train, options.test)
    )
    arguments = TrainingArguments(options.out, num_iterations=5, save_strategy="no", show_progress_bar=False)
    trainer = Trainer(SetFitModel.from_pretrained(options.model), arguments, train_dataset=train)
    trainer.train()
    predicted = trainer.model.predict(list(test["text"]))
    print(f"accuracy={accuracy_score(list(test['label']), predicted)};", flush=True)


if __name__ == "__main__":
    main()
