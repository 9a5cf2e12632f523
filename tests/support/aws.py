"""moto's server on loopback, behind a layer that records each call and can answer in its place."""

import io
import json
import logging
import os
import re
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import boto3
import botocore.session
from moto.core.model_instances import reset_model_data
from moto.moto_api._internal import moto_api_backend
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

ROLE = "arn:aws:iam::123456789012:role/bertsmith"
IMAGE_URI = "123456789012.dkr.ecr.us-east-1.amazonaws.com/bertsmith:latest"
BUCKET = "tickets"


def refusal(code, message="No.", status=400):
    return Response(json.dumps({"__type": code, "message": message}), status)


class Aws:
    def __init__(self, config):
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self._respond, threaded=True)
        self.url = f"http://127.0.0.1:{self.server.port}"
        self.env = {
            **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "testing"),
            **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull),
            **dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_STS"], self.url),
            "AWS_DEFAULT_REGION": "us-east-1",
            "SAGEMAKER_USER_CONFIG_OVERRIDE": str(config),
        }
        self.calls, self.answers = [], {}

    def reset(self):
        moto_api_backend.reset()
        reset_model_data()
        self.answers.clear()
        self.client("s3").create_bucket(Bucket=BUCKET)
        self.calls.clear()
        return self

    def client(self, service):
        return boto3.Session("testing", "testing", region_name="us-east-1").client(service, endpoint_url=self.url)

    def requests(self, operation):
        return [body for name, body in self.calls if name == operation]

    def objects(self, prefix=""):
        s3 = self.client("s3")
        keys = [each["Key"] for each in s3.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", ())]
        return {key.removeprefix(prefix): s3.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys}

    def _respond(self, environ, start):
        """`answers` maps an operation, or an HTTP method, to a function of the request. None leaves it to moto."""
        operation, body = environ.get("HTTP_X_AMZ_TARGET", "").rpartition(".")[2], None
        if operation:
            content = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
            environ["wsgi.input"], body = io.BytesIO(content), json.loads(content)
        operation = operation or environ["REQUEST_METHOD"]
        self.calls.append((operation, body))
        answer = self.answers.get(operation, lambda _: None)(body)
        return (Response(json.dumps(answer)) if isinstance(answer, dict) else answer or self._moto)(environ, start)


@contextmanager
def serving_aws():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "sagemaker.yaml")
        config.write_text('SchemaVersion: "1.0"\nSageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}\n')
        aws = Aws(config)
        threading.Thread(target=aws.server.serve_forever, daemon=True).start()
        yield aws
        aws.server.shutdown()


def assert_fits_the_service(operation, request):
    """Names, types and minimums by botocore's own validator; maximums, patterns and enums here."""
    shape = botocore.session.Session().get_service_model("sagemaker").operation_model(operation).input_shape
    botocore.validate.validate_parameters(request, shape)
    pending = [(request, shape)]
    while pending:
        value, shape = pending.pop()
        if "max" in shape.metadata:
            assert (value if isinstance(value, int | float) else len(value)) <= shape.metadata["max"], value
        if isinstance(value, str):
            assert re.fullmatch(shape.metadata.get("pattern", ".*").replace(r"\p{L}", r"\w"), value, re.DOTALL), value
            assert value in shape.metadata.get("enum", [value])
        elif isinstance(value, list):
            pending += [(item, shape.member) for item in value]
        elif shape.type_name == "map":
            pending += [pair for key, item in value.items() for pair in ((key, shape.key), (item, shape.value))]
        elif shape.type_name == "structure":
            pending += [(item, shape.members[key]) for key, item in value.items()]
