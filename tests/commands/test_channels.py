"""Channels under other names than those that a job reads."""

import pytest

from support.data import messages, write_folder, write_job, write_messages
from support.running import run


def check_with(channel, base, bert, **settings):
    training = write_folder(write_job(base, {"model_name": str(bert), **settings}))
    write_messages(training.parent / channel / "rows.csv", messages(6, 5))
    return run("check", env={"SAGEMAKER_BASE_DIR": base})


@pytest.mark.parametrize(
    ("channel", "meant"),
    [("eval", "validation"), ("Validaton", "validation"), ("test_data", "test"), ("train", "training")],
)
def test_one_that_looks_meant_for_the_job_stops_it(tmp_path, bert, channel, meant):
    check_with(channel, tmp_path, bert).refused(f"'{channel}' would not be read", f"the channel {meant},")


def test_any_other_is_only_mentioned(tmp_path, bert):
    assert "channel 'sm_drivers' is not used" in check_with("sm_drivers", tmp_path, bert).ok().stdout


def test_one_that_a_setting_names_is_read(tmp_path, bert):
    result = check_with("eval", tmp_path, bert, val_file=str(tmp_path / "input/data/eval/rows.csv")).ok()
    assert "rows.csv" in result.stdout and "channel 'eval'" not in result.stdout
