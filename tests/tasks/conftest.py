from functools import cache

import pytest


@pytest.fixture(scope="session")
def job_of(tmp_path_factory):
    """Given a supervised task, the folder of its case's job, with data/, start/, model/ and results/."""
    from support.cases import prepare_case
    from support.running import run

    @cache
    def train(task):
        folder = tmp_path_factory.mktemp(task)
        run("train", folder / "data", out=folder, **prepare_case(task, folder)).ok()
        return folder

    return train
