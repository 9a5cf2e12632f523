"""Training as a textbook would: one process, whole batches, and the model's own mean loss."""

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from support.data import LABELS


def plain_training(folder, rows, batch_size, lr, multi_label, optimizer=torch.optim.SGD, seed=42, balanced=False):
    """One epoch without dropout. Returns the weights and each update's loss."""
    problem = "multi_label_classification" if multi_label else "single_label_classification"
    model = AutoModelForSequenceClassification.from_pretrained(folder, problem_type=problem).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    optimizer = optimizer(model.parameters(), lr=lr, weight_decay=0)
    order, losses = np.random.default_rng([seed, 0]).permutation(len(rows)), []
    for start in range(0, len(rows), batch_size):
        texts, labels = zip(*(rows[index] for index in order[start : start + batch_size]), strict=True)
        if multi_label:
            targets = torch.tensor([[float(label in row) for label in LABELS] for row in labels])
        else:
            targets = torch.tensor([LABELS.index(row[0]) for row in labels])
        inputs = tokenizer(list(texts), padding=True, truncation=True, max_length=512, return_tensors="pt")
        output = model(**inputs, labels=targets)
        loss = balanced_loss(rows, multi_label)(output.logits, targets) if balanced else output.loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return model.state_dict(), losses


def balanced_loss(rows, multi_label):
    counts = torch.tensor([sum(label in labels for _, labels in rows) for label in LABELS])
    if multi_label:
        return torch.nn.BCEWithLogitsLoss(pos_weight=(len(rows) - counts) / counts)
    return torch.nn.CrossEntropyLoss(weight=1 / counts)


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def update_error(start, expected, actual):
    """How far the update is from the expected one, relative to the size of that."""
    assert set(actual) == set(start)
    gap = sum((actual[name] - expected[name]).double().square().sum() for name in start)
    size = sum((expected[name] - start[name]).double().square().sum() for name in start)
    return float((gap / size).sqrt())
