"""Telling near repeats of one text from the different texts of one template."""

import numpy as np

from bertsmith.data.rows import Fingerprints


def tells_rows_apart(looser: Fingerprints, exact: Fingerprints) -> bool:
    """Whether rows that share a `looser` fingerprint count as repeats, as they do while most rows still differ.

    Where the texts are a few templates with other numbers, or a few names beside other columns, the numbers and the
    columns are the data.
    """
    return 2 * len(np.unique(looser)) >= len(np.unique(exact))
