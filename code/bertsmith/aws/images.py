"""An image's URI: the build that its tag shows, and its digest, which no later push can move."""

import re
from dataclasses import dataclass, replace

from botocore.exceptions import ClientError

from bertsmith.aws.clients import DENIED, Clients, code_of, explained, region_of
from bertsmith.aws.instances import BUILDS
from bertsmith.errors import UserError
from bertsmith.process import log

SERVING = "serving"  # the build without torch
NOT_FOUND = ("RepositoryNotFoundException", "ImageNotFoundException")
_COMMIT = r"[0-9a-f]{7,}(?:-dirty\d*)?"
_PUSHED_TAGS = (rf"(?:latest|{_COMMIT})-({SERVING})", rf"(?:latest|[\w-]+-torch[\d.]+)-({'|'.join(BUILDS)})")


@dataclass(frozen=True)
class Image:
    """Written as Docker does, `repository:tag@digest`. Beside a digest, the tag only says what the image is."""

    repository: str
    tag: str = ""
    digest: str = ""

    @classmethod
    def parse(cls, uri: str | None) -> "Image":
        named, _, digest = (uri or "").partition("@")
        registry, slash, rest = named.rpartition("/")
        name, _, tag = rest.partition(":")
        return cls(registry + slash + name, tag, digest)

    def __str__(self) -> str:
        named = f"{self.repository}:{self.tag}" if self.tag else self.repository
        return f"{named}@{self.digest}" if self.digest else named

    @property
    def uri(self) -> str:
        """For SageMaker, which takes a tag or a digest but not both."""
        return str(replace(self, tag="") if self.digest else self)

    @property
    def build(self) -> str | None:
        return build_of(self.tag)


def build_of(tag: str) -> str | None:
    """From a tag that `make push` gave."""
    for pattern in _PUSHED_TAGS:
        if match := re.fullmatch(pattern, tag):
            return match[1]
    return None


def pinned(clients: Clients, uri: str | None) -> Image:
    """With its digest and its most telling tag, as far as ECR will say."""
    image = Image.parse(uri)
    region = region_of(uri)
    if region not in (None, clients.region):
        raise UserError(
            f"The image is in {region}, and SageMaker in {clients.region} needs one in its own region. "
            f"Give --region {region}, or another --image."
        )
    if not region or (image.tag and image.digest):
        return image
    registry, _, name = image.repository.partition("/")
    wanted = {"imageDigest": image.digest} if image.digest else {"imageTag": image.tag or "latest"}
    with explained(f"look up the image {image}"):
        try:
            found = clients.ecr.describe_images(
                registryId=registry.partition(".")[0], repositoryName=name, imageIds=[wanted]
            )["imageDetails"][0]
        except ClientError as error:
            if code_of(error) not in (*DENIED, *NOT_FOUND):
                raise
            _judge_unlisted(image, is_denied=code_of(error) in DENIED)
            return image
    pushed = sorted(filter(build_of, found.get("imageTags", ())), key=_is_moving)
    return Image(image.repository, pushed[0] if pushed else image.tag, found["imageDigest"])


def _is_moving(tag: str) -> bool:
    return tag in ("", "latest") or tag.startswith("latest-")


def _judge_unlisted(image: Image, is_denied: bool) -> None:
    if not is_denied:  # a pull-through cache lists an image only after its first pull
        log(f"Warning: ECR does not list {image}. SageMaker will refuse it unless it can pull it. Run `make push`.")
    elif image.digest or (image.build and not _is_moving(image.tag)):
        return
    elif _is_moving(image.tag):
        raise UserError(
            f"Each push changes {image}, and access to its digest is denied. Allow ecr:DescribeImages, as the "
            "SubmitPolicy of container/pipeline.yaml does, or give --image with a digest or a commit's tag."
        )
    else:
        log(f"Warning: Access to the digest of {image} is denied. If that tag is pushed again, the code changes.")
