"""Train a text classifier the same way on a laptop, in Docker and on Amazon SageMaker."""

__version__ = "0.1.0"
