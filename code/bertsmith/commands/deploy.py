"""`bertsmith deploy`."""

import sys
from contextlib import redirect_stdout

from bertsmith import stopping
from bertsmith.aws import deploy as endpoints
from bertsmith.aws.clients import connect
from bertsmith.aws.destination import for_inference
from bertsmith.aws.instances import DEFAULT_ENDPOINT_TYPE
from bertsmith.aws.model import open_to_host, open_without_aws
from bertsmith.aws.options import DeployOptions, flag, split_flags
from bertsmith.aws.requests import Request, print_requests, require_valid
from bertsmith.aws.update import log_changes, with_merged_pairs
from bertsmith.errors import UserError
from bertsmith.models.manifest import Manifest
from bertsmith.process import log_error
from bertsmith.settings.resolve import Flags


def deploy(place: str | None, flags: Flags) -> int:
    options, _ = split_flags(DeployOptions, "deploy", flags)
    if not (options.name and (place or options.delete)):
        raise UserError("Give MODEL and --name, as in: bertsmith deploy out/model --name tickets --stack bertsmith")
    require_valid(options, name="EndpointName", instance_type="ProductionVariantInstanceType", env="EnvironmentMap")
    _require_one_kind(options, set(flags))
    with stopping.interrupting():
        if options.dry_run:
            print_requests(_dry_run(str(place), options, flags))
        elif options.delete:
            endpoints.delete(connect(options), options.name)
        else:
            _deploy(str(place), options, flags)
    return 0


def _deploy(place: str, options: DeployOptions, flags: Flags) -> None:
    with open_to_host(place, options) as (clients, model):
        current = endpoints.find_deployment(clients, options)
        if current:
            options = with_merged_pairs(options, current.options, flags)
        options = for_inference(clients, options, model, current.options if current else {}, DEFAULT_ENDPOINT_TYPE)
        _require_one_kind(options, set(flags))
        if current:
            log_changes(options, current.options)
        endpoints.deploy(clients, options, model, current, _trial_request(model.saved.manifest))


def _dry_run(place: str, options: DeployOptions, flags: Flags) -> dict[str, Request]:
    """Standard output is kept for the requests."""
    if options.delete:
        log_error("That would be followed by its models, configurations and uploads, which a dry run cannot look for.")
        return {"DeleteEndpoint": {"EndpointName": options.name}}
    with redirect_stdout(sys.stderr), open_without_aws(place, options) as model:
        options = for_inference(None, options, model, {}, DEFAULT_ENDPOINT_TYPE)
        _require_one_kind(options, set(flags))
        requests = endpoints.build_requests(options, model, None)
    log_error("A dry run cannot look for the endpoint. One that exists is updated, and keeps its other options.")
    return requests


def _require_one_kind(options: DeployOptions, given: set[str]) -> None:
    """With neither flag, an endpoint that exists may yet turn out to be serverless."""
    if options.serverless:
        if misplaced := {"instance_type", "instance_count"} & given:
            raise UserError(f"A serverless endpoint has no instances. Leave out {flag(min(misplaced))}.")
        if options.subnets or options.network_isolation:
            raise UserError(
                "A serverless endpoint can have neither a VPC nor network isolation, which the flags, the stack or the "
                "job ask for. Use --instance-type, or add --subnets '' --security-groups '' --network-isolation false."
            )
    elif options.instance_type and (misplaced := {"memory_gb", "max_concurrency"} & given):
        raise UserError(f"{flag(min(misplaced))} is for a serverless endpoint. Add --serverless, or leave it out.")


def _trial_request(manifest: Manifest) -> object:
    text = f"Is this {manifest.mask_token or 'endpoint'} working?"
    return {"inputs": [{"text": text, "text_pair": "Yes, it is."} if manifest.text_pair_col else text]}
