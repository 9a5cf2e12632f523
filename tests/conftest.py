import os
from pathlib import Path

import pytest
from hypothesis import settings

for inherited in [name for name in os.environ if name.startswith("AWS_")]:  # a profile, or CodeBuild's own role
    del os.environ[inherited]
# Before any library reads them. Only the tests of the hub itself go online.
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", AWS_EC2_METADATA_DISABLED="true")
os.environ["SAGEMAKER_SUPPRESS_V2_WARNING"] = "1"
# The fork server imports support.warm.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
pytest.register_assert_rewrite("support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--simulate-gpus", action="store_true", help="run the gpu tests on support/cuda.py")


def pytest_configure(config):
    if config.option.markexpr != "gpu" or config.option.simulate_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    from support.tiny import save_model

    return save_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, bert):
    """A job's folder, with data/, model/ and results/. Its scores are calibrated, and it reads 16 tokens."""
    from support.data import write_folder
    from support.running import run

    folder = tmp_path_factory.mktemp("trained")
    data = write_folder(folder / "data", train=90, val=45)
    run("train", data, out=folder, model_name=bert, max_seq_length=16, lr=3e-3, global_batch_size=8).ok()
    return folder


@pytest.fixture(scope="session")
def aws_server():
    from support.aws import serving_aws

    with serving_aws() as server:
        yield server


@pytest.fixture
def aws(aws_server):
    return aws_server.reset()


@pytest.fixture
def hosting(aws):
    from support.hosting import Hosting

    with Hosting(aws) as hosting:
        yield hosting
    aws.assert_all_fit_the_service()


@pytest.fixture
def data(tmp_path):
    from support.data import write_folder

    return write_folder(tmp_path / "data")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    from support.tiny import save_sentence_encoder

    return save_sentence_encoder(tmp_path_factory.mktemp("encoder"))
