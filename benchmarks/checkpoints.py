"""What a checkpoint costs, as a share of the default interval: `python benchmarks/checkpoints.py [MODEL ...]`."""

import re
import statistics
import sys
from pathlib import Path

from running import MINILM, run_bertsmith

from bertsmith.training.checkpoints import INTERVAL_SECONDS

SAMPLE = Path(__file__).parents[1] / "local_test/ml/input/data/training"


def main():
    print("| Model | Seconds a save | Share of training time |", "|" + " --- |" * 3, sep="\n")
    for model in sys.argv[1:] or [MINILM]:
        # The largest kind: weight decay puts every embedding in it, and the second epoch adds the best weights.
        settings = {"weight_decay": 0.01, "global_batch_size": 64, "max_seq_length": 8}
        log = run_bertsmith(SAMPLE, model_name=model, epochs=2, checkpoint_steps=1, **settings)
        saves = [float(found) for _, line in log.lines for found in re.findall(r"^Checkpoint .* in (\S+) s", line)]
        seconds = statistics.median(saves[-3:])
        print(f"| {model} | {seconds:.2f} | {seconds / INTERVAL_SECONDS:.2%} |", flush=True)


if __name__ == "__main__":
    main()
