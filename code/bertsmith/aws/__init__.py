"""The only code that knows /opt/ml and the SageMaker toolkit."""
