"""Clients for AWS, and its errors in plain words."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from bertsmith.aws.options import SubmitOptions
from bertsmith.errors import JobError, UserError, first_line

RETRIES = Config(retries={"mode": "standard", "total_max_attempts": 8})  # with backoff, for throttling too
THROTTLED = {"Throttling", "ThrottlingException", "TooManyRequestsException", "RequestLimitExceeded", "SlowDown"}
DENIED = {"AccessDenied", "AccessDeniedException", "Forbidden", "403"}
SIGNED_OUT = {
    *("ExpiredToken", "ExpiredTokenException", "InvalidAccessKeyId", "InvalidClientTokenId"),
    *("SignatureDoesNotMatch", "InvalidSignatureException", "UnrecognizedClientException"),
}
SIGN_IN = "Run `aws configure` or `aws sso login`, or set AWS_PROFILE."
NO_CREDENTIALS = (
    *(exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ProfileNotFound),
    *(exceptions.CredentialRetrievalError, exceptions.TokenRetrievalError, exceptions.SSOError),
)


@dataclass(frozen=True)
class Clients:
    region: str
    profile: str | None
    sagemaker: Any
    s3: Any
    logs: Any
    cloudformation: Any
    ecr: Any


def connect(options: SubmitOptions) -> Clients:
    with explained("sign in"):
        # The AWS CLI reads this variable, and boto3 does not.
        session = boto3.Session(
            region_name=options.region or os.environ.get("AWS_REGION"), profile_name=options.profile
        )
        if session.get_credentials() is None:
            raise exceptions.NoCredentialsError
        if not (region := session.region_name or region_of(options.image)):
            raise UserError("No AWS region is set. Give --region, or run `aws configure`.")
        names = ("sagemaker", "s3", "logs", "cloudformation", "ecr")
        return Clients(region, options.profile, *(session.client(name, region, config=RETRIES) for name in names))


def region_of(image: str | None) -> str | None:
    match = re.search(r"\.dkr\.ecr\.([a-z0-9-]+)\.amazonaws\.", image or "")
    return match[1] if match else None


def code_of(error: BaseException) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, exceptions.ClientError) else ""


def is_transient(error: BaseException) -> bool:
    """Whether the same call may well succeed later."""
    if isinstance(error, exceptions.ClientError):
        return code_of(error) in THROTTLED or error.response["ResponseMetadata"].get("HTTPStatusCode", 0) >= 500
    return isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)


@contextmanager
def explained(action: str, then: str = "") -> Iterator[None]:
    """`then` says where that leaves the user."""
    try:
        yield
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        advice, status = _advice(error)
        said = error.response["Error"].get("Message") if isinstance(error, exceptions.ClientError) else None
        cause = (said or first_line(error)).rstrip(". ")
        raise JobError(" ".join(filter(None, [f"Error: Cannot {action}: {cause}.", advice, then])), status) from None


def _advice(error: Exception) -> tuple[str, int]:
    code = code_of(error)
    if isinstance(error, NO_CREDENTIALS) or code in SIGNED_OUT:
        return f"There are no valid AWS credentials. {SIGN_IN}", 2
    if code in DENIED:
        return "Access is denied. The SubmitPolicy of container/pipeline.yaml grants all that submit needs.", 2
    if code == "ResourceLimitExceeded":
        return "That is over a quota (spot has its own). Ask for more in Service Quotas, or change --instance-type.", 2
    if code == "NoSuchBucket":
        return "Check --bucket, or create the bucket in the job's region.", 2
    if is_transient(error):
        return "AWS is throttling the requests. Try again later." if code in THROTTLED else "Try again later.", 1
    return "", 2 if code.startswith("Validation") else 1
