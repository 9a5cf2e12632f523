"""Train with version 3 of the SageMaker SDK: on this machine for a folder, and on SageMaker for an S3 prefix.

python examples/model_trainer.py IMAGE ROLE tickets/
python examples/model_trainer.py IMAGE ROLE s3://bucket/tickets/ s3://bucket/jobs

Give IMAGE by a commit's tag or a digest, since each push moves `latest`.
"""

import os
import sys

from sagemaker.train.configs import Compute, InputData, MetricDefinition, OutputDataConfig, StoppingCondition
from sagemaker.train.model_trainer import Mode, ModelTrainer

from bertsmith import METRIC_DEFINITIONS

# The SDK would refuse a role without EC2's network permissions, which only a job in a VPC needs.
os.environ["SAGEMAKER_VALIDATE_ROLE"] = "false"

image, role, data, *output = sys.argv[1:]
on_aws = data.startswith("s3://")

trainer = ModelTrainer(
    training_image=image,
    role=role,
    base_job_name="bertsmith",
    training_mode=Mode.SAGEMAKER_TRAINING_JOB if on_aws else Mode.LOCAL_CONTAINER,
    compute=Compute(instance_type="ml.g5.xlarge" if on_aws else "local_cpu", instance_count=1),
    output_data_config=OutputDataConfig(s3_output_path=output[0]) if on_aws else None,
    stopping_condition=StoppingCondition(max_runtime_in_seconds=24 * 3600),  # the default is one hour
    hyperparameters={"epochs": 1, "multi_label": False, "label_col": ["label"]},
).with_metric_definitions([MetricDefinition(name=each["Name"], regex=each["Regex"]) for each in METRIC_DEFINITIONS])
trainer.train(input_data_config=[InputData(channel_name="training", data_source=data)])
