"""Train on spot instances and deploy, with version 2 of the SageMaker SDK.

python examples/estimator.py IMAGE ROLE s3://bucket/tickets/ s3://bucket/jobs

Give IMAGE by a commit's tag or a digest, since each push moves `latest`.
"""

import sys

from sagemaker.deserializers import JSONDeserializer
from sagemaker.estimator import Estimator
from sagemaker.serializers import JSONSerializer
from sagemaker.utils import unique_name_from_base

from bertsmith import METRIC_DEFINITIONS

image, role, data, output = sys.argv[1:]
name = unique_name_from_base("bertsmith")

estimator = Estimator(
    image,
    role,
    base_job_name="bertsmith",  # the SDK would make an invalid one from a digest
    instance_count=1,
    instance_type="ml.g5.xlarge",
    output_path=output,
    hyperparameters={"epochs": 4, "multi_label": False},
    metric_definitions=METRIC_DEFINITIONS,
    use_spot_instances=True,
    max_run=6 * 3600,
    max_wait=12 * 3600,
    checkpoint_s3_uri=f"{output}/{name}/checkpoints",  # an interrupted job resumes from here
    disable_profiler=True,
)
estimator.fit({"training": data}, job_name=name)

predictor = estimator.deploy(1, "ml.m5.xlarge", serializer=JSONSerializer(), deserializer=JSONDeserializer())
try:
    print(predictor.predict({"inputs": ["My parcel never came"]}))
finally:
    predictor.delete_endpoint()  # it is billed by the hour until then
