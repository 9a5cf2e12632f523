"""A SageMaker Pipeline that trains, evaluates, and registers the model if it is good enough, with version 2 of the SDK.

python examples/pipeline.py IMAGE ROLE s3://bucket/train.csv s3://bucket/jobs s3://bucket/test.csv
"""

import sys

from sagemaker.estimator import Estimator
from sagemaker.model import Model
from sagemaker.model_metrics import MetricsSource, ModelMetrics
from sagemaker.processing import ProcessingInput, ProcessingOutput, Processor
from sagemaker.workflow.condition_step import ConditionStep
from sagemaker.workflow.conditions import ConditionGreaterThanOrEqualTo
from sagemaker.workflow.fail_step import FailStep
from sagemaker.workflow.functions import Join, JsonGet
from sagemaker.workflow.model_step import ModelStep
from sagemaker.workflow.parameters import ParameterFloat, ParameterString
from sagemaker.workflow.pipeline import Pipeline
from sagemaker.workflow.pipeline_context import PipelineSession
from sagemaker.workflow.properties import PropertyFile
from sagemaker.workflow.steps import ProcessingStep, TrainingStep

from bertsmith import METRIC_DEFINITIONS

FOLDER = "/opt/ml/processing"


def by_digest(session, image):
    """A version may be approved long after it was registered, and by then a tag may have moved to other code."""
    if "@" in image:
        return image
    repository, _, tag = image.partition(":")
    registry, _, name = repository.partition("/")
    found = session.boto_session.client("ecr").describe_images(
        registryId=registry.partition(".")[0], repositoryName=name, imageIds=[{"imageTag": tag or "latest"}]
    )
    return f"{repository}@{found['imageDetails'][0]['imageDigest']}"


def build_pipeline(session, image, role, output):
    train_data, test_data = ParameterString("Train"), ParameterString("Test")
    min_score = ParameterFloat("MinScore", 0.8)
    machine = {"instance_count": 1, "instance_type": "ml.m5.2xlarge", "sagemaker_session": session}
    machine["base_job_name"] = "bertsmith"  # the SDK would make an invalid one from a digest

    estimator = Estimator(image, role, output_path=output, metric_definitions=METRIC_DEFINITIONS, **machine)
    train = TrainingStep("Train", step_args=estimator.fit({"training": train_data}))
    archive = train.properties.ModelArtifacts.S3ModelArtifacts

    metrics = PropertyFile("Metrics", output_name="scores", path="metrics.json")
    scores = Join("/", [output, train.properties.TrainingJobName, "scores"])
    job = Processor(role, image, entrypoint=["bertsmith"], **machine).run(
        arguments=["evaluate", f"{FOLDER}/model", f"{FOLDER}/data", "--out", f"{FOLDER}/out"],
        inputs=[ProcessingInput(archive, f"{FOLDER}/model"), ProcessingInput(test_data, f"{FOLDER}/data")],
        outputs=[ProcessingOutput(f"{FOLDER}/out", scores, output_name="scores")],
    )
    evaluate = ProcessingStep("Evaluate", step_args=job, property_files=[metrics])

    version = Model(image, archive, role, sagemaker_session=session).register(
        content_types=["application/json"],
        response_types=["application/json"],
        model_package_group_name="tickets",
        approval_status="PendingManualApproval",
        model_metrics=ModelMetrics(MetricsSource("application/json", Join("/", [scores, "metrics.json"]))),
    )
    gate = ConditionStep(
        "Gate",
        conditions=[ConditionGreaterThanOrEqualTo(JsonGet(evaluate.name, metrics, "test.f1_macro"), min_score)],
        if_steps=[] if session.local_mode else [ModelStep("Register", step_args=version)],  # local mode has no registry
        else_steps=[FailStep("Refuse", error_message="The model's macro F1 is below MinScore.")],
    )
    return Pipeline(
        "bertsmith",
        parameters=[train_data, test_data, min_score],
        steps=[train, evaluate, gate],
        sagemaker_session=session,
    )


if __name__ == "__main__":
    image, role, train_data, output, test_data = sys.argv[1:]
    session = PipelineSession(default_bucket=output.split("/")[2])
    pipeline = build_pipeline(session, by_digest(session, image), role, output)
    pipeline.upsert(role)
    print(pipeline.start({"Train": train_data, "Test": test_data}).arn)
