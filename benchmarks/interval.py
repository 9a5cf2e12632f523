"""How often the 95% interval of macro F1 holds the true score, in simulation: python benchmarks/interval.py"""

import numpy as np

from bertsmith.tasks.classification.metrics import f1_interval, macro_f1

SAMPLES = 400
CASES = {  # each label's share of the rows and its recall, and the sizes of the samples
    "Two labels, balanced": ([0.5, 0.5], [0.85, 0.85], (24, 200)),
    "2% positives": ([0.98, 0.02], [0.995, 0.7], (100, 1000)),
    "30 labels, balanced": ([1 / 30] * 30, [0.8] * 30, (150,)),
}


def draw(rng, shares, recalls, rows):
    """Label by label, as rows are held out. A mistake is any other label."""
    labels = np.eye(len(shares), dtype=bool)
    truth = np.repeat(np.arange(len(shares)), np.rint(np.multiply(shares, rows)).astype(int))
    errors = (rng.random(len(truth)) > np.take(recalls, truth)) * rng.integers(1, len(shares), len(truth))
    return labels[truth], labels[(truth + errors) % len(shares)]


def main():
    rng = np.random.default_rng(1)
    print("| Data | Rows | Coverage | Mean width |\n| --- | --- | --- | --- |")
    for name, (shares, recalls, sizes) in CASES.items():
        true = macro_f1(*draw(rng, shares, recalls, 500_000))
        for rows in sizes:
            low, high = np.transpose([f1_interval(*draw(rng, shares, recalls, rows)) for _ in range(SAMPLES)])
            print(f"| {name} | {rows:,} | {np.mean((low <= true) & (true <= high)):.1%} | {np.mean(high - low):.2f} |")


if __name__ == "__main__":
    main()
