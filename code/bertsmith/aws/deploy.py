"""Creating, updating and deleting an endpoint. Each deployment has a model and a configuration of one new name."""

import json
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from botocore.exceptions import ClientError

from bertsmith import stopping
from bertsmith.aws.clients import (
    Clients,
    code_of,
    create,
    explained,
    failure_reason,
    hide,
    if_found,
    is_in_progress,
    patiently,
    printable,
    undoing,
    wait_until,
)
from bertsmith.aws.images import Image
from bertsmith.aws.instances import amis
from bertsmith.aws.logs import show_tail
from bertsmith.aws.model import Model, create_model, hosting_environment, model_request
from bertsmith.aws.options import DeployOptions
from bertsmith.aws.requests import (
    Request,
    checked,
    name_prefix,
    network_options,
    new_name,
    optional,
    tag_list,
    volume_key,
)
from bertsmith.aws.s3 import S3Path
from bertsmith.errors import JobError, UserError, plural, quote
from bertsmith.process import log

# Tags. Only what has the first, with the endpoint's name, is ever changed or deleted.
OWNER = "bertsmith:endpoint"
UPLOADED = "bertsmith:uploaded"
KMS_KEY = "bertsmith:kms-key"
IMAGE_TAG = "bertsmith:image-tag"  # says which build a digest is, even after the tag has moved on
SETTLED = ("InService", "Failed", "OutOfService", "UpdateRollbackFailed")
ANSWER_SHOWN = 600  # characters


@dataclass(frozen=True)
class Deployment:
    """The one that an endpoint has now."""

    name: str
    endpoint_arn: str
    options: Mapping[str, Any]


def find_deployment(clients: Clients, options: DeployOptions) -> Deployment | None:
    name = str(options.name)
    with explained(f"look for the endpoint {name}"):
        endpoint = _own_endpoint(clients, name)
        if not endpoint:
            return None
        _require_updatable(clients, name, endpoint)
        config = clients.sagemaker.describe_endpoint_config(EndpointConfigName=endpoint["EndpointConfigName"])
        model = clients.sagemaker.describe_model(ModelName=endpoint["EndpointConfigName"])
        tags = _tags(clients, model["ModelArn"])
    variant = config["ProductionVariants"][0]
    if options.serverless and not variant.get("ServerlessConfig"):
        raise UserError(f"SageMaker cannot make {name} serverless, since it has instances. Choose another --name.")
    earlier = _options_of(model, variant, tags, wants_instances=bool(options.instance_type))
    hide(earlier["env"].values())
    return Deployment(model["ModelName"], endpoint["EndpointArn"], earlier)


def _require_updatable(clients: Clients, name: str, endpoint: Mapping[str, Any]) -> None:
    status = endpoint["EndpointStatus"]
    if status == "Failed" or status not in SETTLED:
        fix = "Delete it first:" if status == "Failed" else "Try again once it is in service, or delete it:"
        raise UserError(f"The endpoint {name} is {status}. {fix}\n  {_delete_command(clients, name)}")
    if not endpoint["EndpointConfigName"].startswith(name_prefix(name)):
        raise UserError(f"The endpoint {name} has a configuration that deploy did not make. Choose another --name.")


def _options_of(
    model: Mapping[str, Any], variant: Mapping[str, Any], tags: Mapping[str, str], wants_instances: bool
) -> dict[str, Any]:
    """The reverse of `build_requests`."""
    container = model["PrimaryContainer"]
    serverless = {} if wants_instances else variant.get("ServerlessConfig") or {}
    env = dict(container.get("Environment") or {})
    if hosting_environment(bool(variant.get("ServerlessConfig"))).items() <= env.items():
        env = {key: value for key, value in env.items() if key not in hosting_environment()}
    uploaded = _uploaded(model, tags)
    image = Image.parse(container["Image"])
    return network_options(model) | {
        "image": str(replace(image, tag=tags.get(IMAGE_TAG, image.tag))),
        "role": model["ExecutionRoleArn"],
        "bucket": uploaded and str(uploaded.parent.parent),
        "instance_type": variant.get("InstanceType"),
        "instance_count": variant.get("InitialInstanceCount"),
        "serverless": bool(serverless),
        "memory_gb": serverless.get("MemorySizeInMB", 0) // 1024,
        "max_concurrency": serverless.get("MaxConcurrency"),
        "kms_key": tags.get(KMS_KEY),
        "tags": {key: value for key, value in tags.items() if not key.startswith(("aws:", "bertsmith:"))},
        "env": env,
    }


def build_requests(options: DeployOptions, model: Model, current: Deployment | None) -> dict[str, Request]:
    """By operation, in the order in which they are made."""
    name = new_name(str(options.name))
    owner = {OWNER: str(options.name).lower()}
    tags = tag_list((options.tags or {}) | owner)
    variant = {"VariantName": "AllTraffic", "ModelName": name, **_hardware(options)}
    config = {"EndpointConfigName": name, "ProductionVariants": [variant], "Tags": tags}
    environment = hosting_environment(options.serverless)
    requests = {
        "CreateModel": model_request(options, name, model, environment, owner | _notes(options, model)),
        "CreateEndpointConfig": config | optional(KmsKeyId=volume_key(options)),
    }
    endpoint = {"EndpointName": options.name, "EndpointConfigName": name}
    if current:
        requests["UpdateEndpoint"] = endpoint
    else:
        requests["CreateEndpoint"] = endpoint | {"Tags": tags}
    return {operation: checked(operation, request) for operation, request in requests.items()}


def _notes(options: DeployOptions, model: Model) -> dict[str, str]:
    """Tags for the next deployment to read."""
    uploaded = None if model.archive else "true"
    return optional(**{UPLOADED: uploaded, KMS_KEY: options.kms_key, IMAGE_TAG: Image.parse(options.image).tag})


def _hardware(options: DeployOptions) -> Request:
    if not options.serverless:
        ami, _ = amis(str(options.instance_type), Image.parse(options.image).build)
        instances = {"InstanceType": options.instance_type, "InitialInstanceCount": options.instance_count}
        return instances | optional(InferenceAmiVersion=ami)
    size = {"MemorySizeInMB": 1024 * options.memory_gb, "MaxConcurrency": options.max_concurrency}
    return {"ServerlessConfig": size}


def deploy(clients: Clients, options: DeployOptions, model: Model, current: Deployment | None, trial: object) -> None:
    """`trial` is a request that the model should be able to answer."""
    requests = build_requests(options, model, current)
    endpoint = str(options.name)
    name = requests["CreateModel"]["ModelName"]
    delete = _delete_command(clients, endpoint)
    archive = model.place(options, name)
    hardware = "serverless" if options.serverless else f"on {options.instance_count} x {options.instance_type}"
    log(f"The endpoint will run {options.image}, {hardware}.")

    def undo() -> str:
        outcome = _roll_back(clients, endpoint, name, current) if current else _withdraw(clients, endpoint, name)
        if outcome is None:
            return f"The update goes on without downtime. The next deploy to {endpoint} removes the spare model."
        _remove(clients, name, None if model.archive else archive)
        return outcome

    otherwise = (
        f"The endpoint {endpoint} goes on answering, and may finish the update. The next deploy to it cleans up."
        if current
        else f"The endpoint {endpoint} may still start, and is then billed. To remove all that was made:\n  {delete}"
    )
    if not model.archive:
        otherwise += f"\nIf that finds nothing, only {archive} may be left."
    with undoing(undo, otherwise), explained(f"deploy {endpoint}"):
        start = time.time()
        create_model(clients, options, model, requests["CreateModel"])
        create(clients.sagemaker.create_endpoint_config, requests["CreateEndpointConfig"])
        if current:
            _retag(clients, current, options, requests["CreateEndpointConfig"]["Tags"])
            clients.sagemaker.update_endpoint(**requests["UpdateEndpoint"])
            log(f"Updating {endpoint}, which takes some minutes. The earlier model answers meanwhile.")
        else:
            create(clients.sagemaker.create_endpoint, requests["CreateEndpoint"])
            log(f"Creating {endpoint}, which takes some minutes. Ctrl-C deletes it.")
        try:
            _require_started(clients, endpoint, name)
            is_tested = _try_request(clients, endpoint, trial)
        except JobError:
            show_tail(clients.logs, f"Endpoints/{endpoint}", since=start)
            raise
    billing = "for each request" if options.serverless else "for as long as it runs"
    log(f"{endpoint} is in service, and is billed {billing}. To delete it:\n  {delete}")
    if current and not is_tested:
        log(f"The earlier model, {current.name}, is kept until the next deploy.")
    else:
        _remove_earlier(clients, endpoint, name)


def _retag(clients: Clients, current: Deployment, options: DeployOptions, tags: list[dict[str, str]]) -> None:
    clients.sagemaker.add_tags(ResourceArn=current.endpoint_arn, Tags=tags)
    if removed := [key for key in current.options["tags"] if key not in (options.tags or {})]:
        clients.sagemaker.delete_tags(ResourceArn=current.endpoint_arn, TagKeys=removed)


def _remove_earlier(clients: Clients, endpoint: str, name: str) -> None:
    try:
        with explained("remove the earlier models", f"{endpoint} is not affected."):
            _remove_deployments(clients, endpoint, keep=name)
    except stopping.Stop:
        raise stopping.Stopped(f"{endpoint} is in service. The next deploy to it removes the earlier model.") from None


def delete(clients: Clients, endpoint: str) -> None:
    again = f"To finish deleting it:\n  {_delete_command(clients, endpoint)}"
    try:
        with explained(f"delete {endpoint}", again):
            if found := _own_endpoint(clients, endpoint):
                _delete_endpoint(clients, endpoint)
            count = _remove_deployments(clients, endpoint)
    except stopping.Stop:
        raise stopping.Stopped(f"{endpoint} may still be running. {again}") from None
    if not (found or count):
        raise UserError(f"There is no endpoint {quote(endpoint)} in {clients.region}. Check --name and --region.")
    made = f"{plural(count, 'model')}, and all else that was made for"
    log(f"Deleted the endpoint {endpoint}, {made} it." if found else f"Deleted {made} {endpoint}, which was gone.")


def _require_started(clients: Clients, endpoint: str, name: str) -> None:
    """After a failed update the endpoint is in service too, but with its earlier configuration."""
    found = _settled(clients, endpoint)
    if found["EndpointStatus"] != "InService" or found["EndpointConfigName"] != name:
        raise JobError(f"Error: The endpoint did not start with this model: {failure_reason(found)}")


def _try_request(clients: Clients, endpoint: str, trial: object) -> bool:
    """Returns whether it could be sent. A company may allow requests only from inside its VPC."""
    body = json.dumps(trial, ensure_ascii=False)
    request = {"EndpointName": endpoint, "ContentType": "application/json", "Accept": "application/json", "Body": body}
    try:
        answer = patiently(lambda: clients.runtime.invoke_endpoint(**request)["Body"].read()).decode(errors="replace")
    except ClientError as error:
        said = printable(error.response["Error"].get("Message", ""))
        if code_of(error) == "ModelError":
            raise JobError(f"Error: The endpoint started, but could not answer a request: {said}") from None
        log(f"Warning: Could not send it a request, so it is untested: {said}")
        return False
    shown = f"{answer[:ANSWER_SHOWN]}..." if len(answer) > ANSWER_SHOWN else answer.strip()
    log(printable(f"Request: {body}\nAnswer:  {shown}"))
    return True


def _withdraw(clients: Clients, endpoint: str, name: str) -> str:
    found = if_found(clients.sagemaker.describe_endpoint, EndpointName=endpoint)
    if found and found["EndpointConfigName"] == name:
        _delete_endpoint(clients, endpoint)
    return "All that was made for the endpoint is deleted again, so nothing is running."


def _roll_back(clients: Clients, endpoint: str, name: str, earlier: Deployment) -> str | None:
    """None where the new deployment has to stay. SageMaker cannot cancel an update."""
    found = clients.sagemaker.describe_endpoint(EndpointName=endpoint)
    if found["EndpointStatus"] not in SETTLED or (stopping.requested() and found["EndpointConfigName"] == name):
        return None
    if found["EndpointConfigName"] == name:
        log("Putting the earlier model back.")
        clients.sagemaker.update_endpoint(EndpointName=endpoint, EndpointConfigName=earlier.name)
        found = _settled(clients, endpoint)
    if found["EndpointConfigName"] == name:
        raise JobError("The earlier model did not start again.")
    return f"{endpoint} has its earlier model, and its status is {found['EndpointStatus']}. The new one is deleted."


def _delete_endpoint(clients: Clients, endpoint: str) -> None:
    try:
        if_found(clients.sagemaker.delete_endpoint, EndpointName=endpoint)
    except ClientError as error:
        if not is_in_progress(error):
            raise
        log(f"SageMaker cannot delete {endpoint} while it is starting. Waiting for that; Ctrl-C gives up.")
        if if_found(lambda: _settled(clients, endpoint)):
            clients.sagemaker.delete_endpoint(EndpointName=endpoint)


def _settled(clients: Clients, endpoint: str) -> dict[str, Any]:
    wait_until(clients, "Endpoint", endpoint, SETTLED)
    return patiently(lambda: clients.sagemaker.describe_endpoint(EndpointName=endpoint))


def _remove_deployments(clients: Clients, endpoint: str, keep: str | None = None) -> int:
    """Returns how many there were."""
    models = [(name, tags) for name, tags in _own_models(clients, endpoint) if name != keep]
    for name, tags in models:
        _remove(clients, name, _uploaded(clients.sagemaker.describe_model(ModelName=name), tags))
    return len(models)


def _uploaded(model: Mapping[str, Any], tags: Mapping[str, str]) -> S3Path | None:
    """The model's archive, if that is ours to delete."""
    return S3Path.parse(model["PrimaryContainer"]["ModelDataUrl"]) if UPLOADED in tags else None


def _remove(clients: Clients, name: str, archive: S3Path | None) -> None:
    """The model goes last, since it is how the rest is found."""
    if archive:
        clients.s3.delete_object(Bucket=archive.bucket, Key=archive.key)
    if_found(clients.sagemaker.delete_endpoint_config, EndpointConfigName=name)
    if_found(clients.sagemaker.delete_model, ModelName=name)


def _own_models(clients: Clients, endpoint: str) -> Iterator[tuple[str, dict[str, str]]]:
    prefix = name_prefix(endpoint)
    for model in clients.sagemaker.get_paginator("list_models").paginate(NameContains=prefix).search("Models[]"):
        tags = _tags(clients, model["ModelArn"]) if model["ModelName"].startswith(prefix) else {}
        if tags.get(OWNER) == endpoint.lower():  # SageMaker's names ignore case
            yield model["ModelName"], tags


def _own_endpoint(clients: Clients, name: str) -> dict[str, Any] | None:
    endpoint = if_found(clients.sagemaker.describe_endpoint, EndpointName=name)
    if endpoint and _tags(clients, endpoint["EndpointArn"]).get(OWNER) != name.lower():
        raise UserError(f"bertsmith did not make the endpoint {name}, so it leaves it alone. Choose another --name.")
    return endpoint


def _tags(clients: Clients, arn: str) -> dict[str, str]:
    tags = clients.sagemaker.get_paginator("list_tags").paginate(ResourceArn=arn).search("Tags[]")
    return {tag["Key"]: tag["Value"] for tag in tags if tag}


def _delete_command(clients: Clients, endpoint: str) -> str:
    return shlex.join(["bertsmith", "deploy", "--name", endpoint, "--delete", *clients.flags])
