"""Search for a learning rate and a number of epochs, with version 2 of the SageMaker SDK.

python examples/tuner.py IMAGE ROLE s3://bucket/tickets/ s3://bucket/jobs

Give IMAGE by a commit's tag or a digest, since each push moves `latest`.
"""

import sys

from sagemaker.estimator import Estimator
from sagemaker.tuner import ContinuousParameter, HyperparameterTuner, IntegerParameter

from bertsmith import METRIC_DEFINITIONS

image, role, data, output = sys.argv[1:]

tuner = HyperparameterTuner(
    Estimator(image, role, instance_count=1, instance_type="ml.g5.xlarge", output_path=output, disable_profiler=True),
    objective_metric_name="val:f1_macro",  # a job's last value is that of the model it saved
    hyperparameter_ranges={"lr": ContinuousParameter(2e-5, 3e-4, "Logarithmic"), "epochs": IntegerParameter(2, 6)},
    metric_definitions=METRIC_DEFINITIONS,
    max_jobs=8,
    max_parallel_jobs=2,
    base_tuning_job_name="bertsmith",
)
tuner.fit({"training": data})
print(tuner.best_training_job())
