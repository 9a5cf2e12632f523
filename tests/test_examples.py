"""`make test-slow`: the examples for the SDKs, as they stand, against moto."""

import sys

import pytest

from bertsmith import METRIC_DEFINITIONS
from support.aws import BUCKET, IMAGE_URI, ROLE, assert_fits_the_service
from support.data import ROOT
from support.running import run_cold

pytestmark = pytest.mark.slow

SDK3 = ROOT / ".venv-sdk3/bin/python"
# The SDK sleeps for half a minute between looks at a job.
HURRIED = "import runpy, sys, time; time.sleep = lambda _: None; runpy.run_path(sys.argv.pop(1))"


def run_example(name, aws, python=sys.executable):
    arguments = [ROOT / "examples" / name, IMAGE_URI, ROLE, f"s3://{BUCKET}/data/", f"s3://{BUCKET}/jobs"]
    return run_cold(*arguments, command=[python, "-c", HURRIED], env=aws.env).ok()


def test_the_estimator_trains_on_spot_and_deploys(aws):
    aws.answers["POST"] = lambda _: {"answered": True} if aws.requests("CreateEndpoint") else None
    assert "{'answered': True}" in run_example("estimator.py", aws).stdout
    (job,), (model,) = aws.requests("CreateTrainingJob"), aws.requests("CreateModel")
    assert_fits_the_service("CreateTrainingJob", job)
    assert job["EnableManagedSpotTraining"] and job["TrainingJobName"] in job["CheckpointConfig"]["S3Uri"]
    assert job["AlgorithmSpecification"]["MetricDefinitions"] == METRIC_DEFINITIONS
    assert model["PrimaryContainer"]["Image"] == IMAGE_URI and aws.requests("DeleteEndpoint")


@pytest.mark.skipif(not SDK3.exists(), reason="needs make install-sdk3")
def test_the_model_trainer_starts_a_job_that_writes_to_the_bucket(aws):
    run_example("model_trainer.py", aws, SDK3)
    (job,) = aws.requests("CreateTrainingJob")
    assert_fits_the_service("CreateTrainingJob", job)
    assert job["OutputDataConfig"]["S3OutputPath"] == f"s3://{BUCKET}/jobs"
    assert job["AlgorithmSpecification"]["MetricDefinitions"] == METRIC_DEFINITIONS


def test_the_tuner_aims_at_a_metric_that_is_defined(aws):
    finished = {"HyperParameterTuningJobStatus": "Completed", "BestTrainingJob": {"TrainingJobName": "the-best"}}
    aws.answers["DescribeHyperParameterTuningJob"] = lambda _: finished
    assert "the-best" in run_example("tuner.py", aws).stdout
    (job,) = aws.requests("CreateHyperParameterTuningJob")
    assert_fits_the_service("CreateHyperParameterTuningJob", job)
    defined = job["TrainingJobDefinition"]["AlgorithmSpecification"]["MetricDefinitions"]
    aim = job["HyperParameterTuningJobConfig"]["HyperParameterTuningJobObjective"]
    assert len(defined) <= 20  # a quota, which the service model does not know
    assert aim["Type"] == "Maximize" and aim["MetricName"] in [each["Name"] for each in defined]
