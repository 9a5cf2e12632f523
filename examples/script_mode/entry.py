"""An entry point of your own, which masks e-mail addresses and then becomes `bertsmith train`.

Estimator(image, role, entry_point="entry.py", source_dir="examples/script_mode", ...)
"""

import os
import re
import tempfile
from pathlib import Path

rows = Path(os.environ["SM_CHANNEL_TRAINING"], "train.csv").read_text(encoding="utf-8")
masked = Path(tempfile.mkdtemp(), "masked.csv")
masked.write_text(re.sub(r"[\w.+-]+@[\w.-]+", "EMAIL", rows), encoding="utf-8")
os.execvp("bertsmith", ["bertsmith", "train", "--train-file", str(masked)])
