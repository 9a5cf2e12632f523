"""Train with version 3 of the SageMaker SDK: on this machine for a folder, and on SageMaker for an S3 prefix.

python examples/model_trainer.py IMAGE ROLE DATA
"""

import sys

from sagemaker.train.configs import Compute, InputData, MetricDefinition, StoppingCondition
from sagemaker.train.model_trainer import Mode, ModelTrainer

from bertsmith import METRIC_DEFINITIONS

image, role, data = sys.argv[1:]
on_aws = data.startswith("s3://")

trainer = ModelTrainer(
    training_image=image,
    role=role,
    training_mode=Mode.SAGEMAKER_TRAINING_JOB if on_aws else Mode.LOCAL_CONTAINER,
    compute=Compute(instance_type="ml.g5.xlarge" if on_aws else "local_cpu", instance_count=1),
    stopping_condition=StoppingCondition(max_runtime_in_seconds=24 * 3600),  # the default is one hour
    hyperparameters={"epochs": 1, "multi_label": False, "label_col": ["label"]},
).with_metric_definitions([MetricDefinition(name=each["Name"], regex=each["Regex"]) for each in METRIC_DEFINITIONS])
trainer.train(input_data_config=[InputData(channel_name="training", data_source=data)])
