"""`make test-container`: a rehearsal of buildspec.yml, against moto and a real registry that wants a password."""

import base64
import json
import os
import shutil
import subprocess
import time
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import bcrypt
import pytest
import yaml

from support.data import ROOT, write_folder, write_job

pytestmark = pytest.mark.container

ADDRESS, COMMIT = "127.0.0.1:5000", "0123456789abcdef0123456789abcdef01234567"
DOCKER_V2 = "application/vnd.docker.distribution.manifest.v2+json"
OCI = "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json"


@pytest.fixture
def registry(tmp_path, aws):
    """Yields a function that reads its API. The password is the one that ECR gives out."""
    if missing := [name for name in ("docker-registry", "aws", "shellcheck") if not shutil.which(name)]:
        pytest.skip(f"the rehearsal needs {', '.join(missing)}")
    token = aws.client("ecr").get_authorization_token()["authorizationData"][0]["authorizationToken"]
    user, password = base64.b64decode(token).split(b":")
    (tmp_path / "users").write_bytes(user + b":" + bcrypt.hashpw(password, bcrypt.gensalt(4)))
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(tmp_path / "images")}},
        "http": {"addr": ADDRESS},
        "auth": {"htpasswd": {"realm": "rehearsal", "path": str(tmp_path / "users")}},
    }
    (tmp_path / "registry.yaml").write_text(yaml.safe_dump(config))

    def get(path):
        headers = {"Authorization": f"Basic {token}", "Accept": f"{OCI}, {DOCKER_V2}"}
        return json.load(build_opener(ProxyHandler({})).open(Request(f"http://{ADDRESS}/v2/{path}", headers=headers)))

    def describe(request):
        manifest = get(f"{request['repositoryName']}/manifests/{request['imageIds'][0]['imageTag']}")
        return {"imageDetails": [{"imageManifestMediaType": manifest["mediaType"]}]}

    aws.answers["DescribeImages"] = describe
    command = ["docker-registry", "serve", tmp_path / "registry.yaml"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        while server.poll() is None:
            try:
                get("")
                break
            except URLError:
                time.sleep(0.1)
        yield get
        server.terminate()


def rehearse(aws, tmp_path, passes=True, **variables):
    """One shell runs each phase's commands until one fails, as CodeBuild does. One test stands in for the suite."""
    spec = yaml.safe_load((ROOT / "buildspec.yml").read_text())
    assert all(phase["on-failure"] == "ABORT" for phase in spec["phases"].values())
    script = "\n".join(f"{{ {line}; }} || exit" for phase in spec["phases"].values() for line in phase["commands"])
    (tmp_path / "test_one.py").write_text(f"def test_one():\n    assert {passes}\n")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTEST"))}
    env |= spec["env"]["variables"] | aws.env | variables
    env |= {"REPOSITORY_URI": f"{ADDRESS}/bertsmith", "CODEBUILD_RESOLVED_SOURCE_VERSION": COMMIT}
    env |= {"PYTEST_ADDOPTS": str(tmp_path / "test_one.py"), "IMAGE": os.environ.get("BERTSMITH_IMAGE", "bertsmith")}
    env |= {"DOCKER_CONFIG": str(tmp_path), "REGISTRY_AUTH_FILE": str(tmp_path / "auth.json")}
    # An AWS CLI before 2.13, such as Debian's, ignores AWS_ENDPOINT_URL.
    (tmp_path / "aws").write_text(f'#!/bin/sh\nexec "{shutil.which("aws")}" --endpoint-url {aws.url} "$@"\n')
    (tmp_path / "aws").chmod(0o755)
    env["PATH"] = f"{tmp_path}{os.pathsep}{env['PATH']}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run([spec["env"]["shell"], "-c", script], cwd=ROOT, env=env, **pipes)


@pytest.mark.long
def test_only_a_build_that_passes_is_pushed(aws, registry, tmp_path):
    failed = rehearse(aws, tmp_path, passes=False)
    assert failed.returncode and "1 failed" in failed.stdout, failed.stdout
    write_folder(write_job(tmp_path / "broken", {"multi_label": "maybe"}))
    failed = rehearse(aws, tmp_path, INPUT=str(tmp_path / "broken/input"))
    assert failed.returncode and "multi_label is 'maybe'" in failed.stdout, failed.stdout
    assert registry("_catalog")["repositories"] == []

    describe, oci = aws.answers["DescribeImages"], OCI.partition(",")[0]
    aws.answers["DescribeImages"] = lambda _: {"imageDetails": [{"imageManifestMediaType": oci}]}
    failed = rehearse(aws, tmp_path)
    assert failed.returncode and f"a manifest of type {oci}" in failed.stdout, failed.stdout
    assert not any("latest" in tag for tag in registry("bertsmith/tags/list")["tags"])

    aws.answers["DescribeImages"] = describe
    passed = rehearse(aws, tmp_path)
    assert passed.returncode == 0 and "My parcel never came," in passed.stdout, passed.stdout
    serving, tag, *moving = sorted(registry("bertsmith/tags/list")["tags"])
    assert tag.startswith(f"{COMMIT[:12]}-torch") and tag.endswith("-cpu") and serving == f"{COMMIT[:12]}-serving"
    assert moving == ["latest", "latest-cpu", "latest-serving"]
    assert registry(f"bertsmith/manifests/{tag}")["mediaType"] == DOCKER_V2
