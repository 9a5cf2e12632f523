"""The only code that knows /opt/ml, the SageMaker toolkit and boto3."""
