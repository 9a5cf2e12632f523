"""What the tokens show: texts that are cut, and a model that does not know the language."""

import numpy as np
import pyarrow.compute as pc

from bertsmith.data.rows import Rows
from bertsmith.data.store import Store
from bertsmith.faults import Findings, counted
from bertsmith.models.manifest import Reading

MOST_UNKNOWN = 0.05
# A tokenizer that knows a script needs under a third of a token per byte. One that spells it out has no
# unknown tokens to give it away, but needs about half.
MOST_TOKENS_PER_BYTE = 0.42
OTHER_MODEL = "Choose a model for the language, such as FacebookAI/xlm-roberta-base."


def check_lengths(rows: Rows, store: Store, reading: Reading, limit: int | None, findings: Findings) -> None:
    lengths, max_length = store.full_lengths, reading.max_seq_length
    if not (cut := np.flatnonzero(store.truncated)).size:
        return
    if reading.long_text == "windows":
        cause = f"The text is cut after {counted(reading.max_windows, 'window')} of {max_length} tokens"
        fix = f"The longest has {lengths.max():,} tokens. Raise max_windows or max_seq_length."
        if reading.text_pair_col:
            cause += ", or the shorter of its pair to half a window,"
        findings.warnings.append(rows.places.fault(cut, cause, fix))
        return
    enough = int(np.quantile(lengths, 0.99, method="inverted_cdf"))
    fix = f"That is {cut.size / len(rows):.1%} of the training rows; a length of {enough} would hold 99%."
    if enough > max_length:
        fix += " Raise max_seq_length" if limit is None or limit > max_length else " That is more than this model reads"
        fix += f" (at most {limit})." if limit else "."
        fix += " With long_text set to windows, all of a text is read."
    findings.warnings.append(rows.places.fault(cut, f"The text is cut to {max_length} tokens", fix))


def check_vocabulary(rows: Rows, store: Store, unknown_id: int | None, special: int, findings: Findings) -> None:
    """`special` is the number of tokens that the tokenizer adds to each text."""
    if unknown_id is not None:
        unknown, kept = store.occurrences(unknown_id), np.maximum(store.lengths - special, 1)
        if (share := unknown.sum() / kept.sum()) > MOST_UNKNOWN:
            cause = f"The model's tokenizer does not know {share:.0%} of the tokens, with some"
            findings.warnings.append(rows.places.fault(np.flatnonzero(unknown), cause, OTHER_MODEL))
            return
    texts = [each for each in (rows.texts, rows.pairs) if each is not None]
    size, characters = (
        sum(pc.sum(measure(each)).as_py() for each in texts) for measure in (pc.binary_length, pc.utf8_length)
    )
    tokens = int(store.full_lengths.sum()) - special * len(store)
    if size > 1.5 * characters and tokens > MOST_TOKENS_PER_BYTE * size:
        findings.warn(f"The model's tokenizer has to spell these texts out letter by letter. {OTHER_MODEL}", rows.name)
