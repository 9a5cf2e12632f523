"""The baseline: the transformers Trainer, in a process of its own. The other benchmarks run it and read its log."""

import argparse
import csv
import json
import tempfile
import time
from pathlib import Path

import torch
import transformers
from nervaluate import Evaluator
from scipy.stats import spearmanr
from transformers.trainer_pt_utils import get_length_grouped_indices

GROUPED_BATCHES = 50  # what the Trainer sorts at a time on a full data set; on a sample it would choose fewer
TEST_STEPS = 100


def encode_records(path, tokenizer, tags, options):
    """Pairs with a number, or words with tags. As in transformers' example, a word's first token has its tag."""
    rows = []
    for record in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        if options.task == "regression":
            rows.append({**tokenizer(record["text"], record["pair"], truncation=True), "labels": record["label"]})
            continue
        tags.extend(sorted(set(record["ner_tags"]) - set(tags)))
        words = (encoded := tokenizer(record["tokens"], is_split_into_words=True, truncation=True)).word_ids()
        labels = [
            -100 if word in (None, before) else tags.index(record["ner_tags"][word])
            for before, word in zip([None, *words], words, strict=False)
        ]
        rows.append({**encoded, "labels": labels})
    return rows


def score_records(output, tags):
    """Spearman's correlation, or F1 over whole entities."""
    if not tags:
        return spearmanr(output.predictions.ravel(), output.label_ids)[0]
    true, found = (
        [[tags[tag] for tag in row[labels >= 0]] for row, labels in zip(side, output.label_ids, strict=True)]
        for side in (output.label_ids, output.predictions.argmax(-1))
    )
    types = sorted({tag[2:] for tag in tags} - {""})
    return Evaluator(true, found, tags=types, loader="list").evaluate()["overall"]["strict"].f1


def encode(path, tokenizer, labels, options):
    if options.task in ("regression", "ner"):
        return encode_records(path, tokenizer, labels, options)
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    labels.extend(sorted({row["label"] for row in rows} - set(labels)))
    padding = "max_length" if options.padding == "max" else False
    settings = {"truncation": True, "max_length": options.length, "padding": padding}
    encoded = tokenizer([row["text"] for row in rows], **settings)
    if options.task == "masked_lm":
        return [{"input_ids": ids} for ids in encoded["input_ids"]]
    return [
        {"input_ids": ids, "attention_mask": mask, "labels": labels.index(row["label"])}
        for row, ids, mask in zip(rows, encoded["input_ids"], encoded["attention_mask"], strict=True)
    ]


class Timed(transformers.Trainer):
    """Trains on a few batches to warm up, then on all rows, and prints a line before and after that."""

    warm_updates, grouped = 0, False

    def _get_train_sampler(self, *_):
        size, lengths = self.args.train_batch_size, [len(row["input_ids"]) for row in self.train_dataset]
        shuffled = torch.randperm(len(lengths)).tolist()
        order = get_length_grouped_indices(lengths, size, GROUPED_BATCHES) if self.grouped else shuffled
        return shuffled[: self.warm_updates * size] + order


class Marks(transformers.TrainerCallback):
    def __init__(self, warm_updates):
        self.warm_updates = warm_updates

    def on_step_end(self, args, state, control, **_):
        if state.global_step in (self.warm_updates, state.max_steps):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            print(f"epoch={1 if state.global_step == self.warm_updates else 2};", flush=True)


class Race(transformers.TrainerCallback):
    """Prints the test accuracy in the last epoch, and the time spent on testing so that it can be taken off."""

    def __init__(self, rows, collator):
        rows = sorted(rows, key=lambda row: len(row["input_ids"]))
        self.batches = [collator(rows[start : start + 64]) for start in range(0, len(rows), 64)]
        self.rows, self.testing_seconds = len(rows), 0.0

    def on_step_end(self, args, state, control, model, **_):
        if (state.max_steps - state.global_step) % TEST_STEPS or state.epoch < args.num_train_epochs - 1:
            return
        start = time.perf_counter()
        with torch.no_grad():
            batches = (batch.to(model.device) for batch in self.batches)
            right = sum(int((model.eval()(**batch).logits.argmax(1) == batch["labels"]).sum()) for batch in batches)
        self.testing_seconds += time.perf_counter() - start
        print(f"step={state.global_step}; accuracy={right / self.rows}; testing={self.testing_seconds};", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument(
        "--task", choices=["classification", "masked_lm", "regression", "ner"], default="classification"
    )
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--padding", choices=["grouped", "batch", "max"], default="grouped")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--warm-updates", type=int, default=2)
    parser.add_argument("--test", type=Path, help="with it: three epochs")
    options = parser.parse_args()

    transformers.set_seed(42)
    tokenizer, labels = transformers.AutoTokenizer.from_pretrained(options.model), []
    rows, collator = encode(options.data, tokenizer, labels, options), transformers.DataCollatorWithPadding(tokenizer)
    if options.task == "masked_lm":
        model = transformers.AutoModelForMaskedLM.from_pretrained(options.model)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    elif options.task == "ner":
        model = transformers.AutoModelForTokenClassification.from_pretrained(options.model, num_labels=len(labels))
        collator = transformers.DataCollatorForTokenClassification(tokenizer)
    else:
        outputs = len(labels) or 1
        model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=outputs)
    on_gpu = torch.cuda.is_available()
    bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=options.batch,
            learning_rate=options.lr,
            num_train_epochs=3 if options.test else 1,
            warmup_steps=0.1,
            train_sampling_strategy="group_by_length" if options.padding == "grouped" else "random",
            optim="adamw_torch_fused",
            bf16=bf16,
            fp16=on_gpu and not bf16,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        is_scored = options.test and options.task != "classification"
        if is_scored:
            trainer = transformers.Trainer(model, arguments, collator, rows)
        elif options.test:
            race = Race(encode(options.test, tokenizer, labels, options), collator)
            trainer = transformers.Trainer(model, arguments, collator, rows, callbacks=[race])
        else:
            trainer = Timed(model, arguments, collator, rows, callbacks=[Marks(options.warm_updates)])
            trainer.warm_updates, trainer.grouped = options.warm_updates, options.padding == "grouped"
        trainer.train()
        if is_scored:
            print(f"score={score_records(trainer.predict(encode(options.test, tokenizer, labels, options)), labels)};")
    if on_gpu:
        print(f"peak_gpu_mb={torch.cuda.max_memory_allocated() / 1e6:.0f};")


if __name__ == "__main__":
    main()
