#!/usr/bin/env bash
# `make push`: test, build both images, run them on the sample, and push them only if all of that passed.
set -euo pipefail
cd "$(dirname "$0")/.."

: "${IMAGE:?run this as make push}" "${SERVING_IMAGE:?}" "${TORCH_VERSION:?}" "${TORCH_BUILD:?}"
if [ -z "${REPOSITORY_URI:-}" ]; then
  REPOSITORY_URI=$(aws cloudformation describe-stacks --stack-name "${STACK:?}" --output text \
    --query "Stacks[0].Outputs[?OutputKey=='RepositoryUri'].OutputValue")
fi
if [[ $REPOSITORY_URI != */* ]]; then
  echo "Error: '$REPOSITORY_URI' is no repository. Set REPOSITORY_URI, or STACK to a complete stack of container/pipeline.yaml." >&2
  exit 2
fi
registry=${REPOSITORY_URI%%/*} account=
if [[ $registry =~ \.ecr\.([a-z0-9-]+)\.amazonaws\. ]]; then
  export AWS_REGION=${BASH_REMATCH[1]} AWS_DEFAULT_REGION=${BASH_REMATCH[1]}
  account=${registry%%.*}
fi
commit=${CODEBUILD_RESOLVED_SOURCE_VERSION:-}
commit=${commit:0:12}
# Uncommitted changes get the time too, so that no later push gives their tag to other code.
commit=${commit:-$(git describe --always --abbrev=12 --dirty="-dirty$(date -u +%Y%m%d%H%M%S)" --exclude '*')}
tag=$commit-torch$TORCH_VERSION-$TORCH_BUILD

# First, so that a missing permission costs seconds.
aws ecr get-login-password | docker login --username AWS --password-stdin "$registry"

make test
export DOCKER_DEFAULT_PLATFORM=linux/amd64 # SageMaker's, even from an Arm laptop
make image CACHE_FROM="$REPOSITORY_URI"
make smoke

# push IMAGE TAG MOVING_TAG...: the moving tags follow only if SageMaker can run what the registry got.
push() {
  local image=$1 name type
  shift
  for name in "$@"; do
    docker tag "$image" "$REPOSITORY_URI:$name"
    docker push "$REPOSITORY_URI:$name"
    [ "$name" = "$1" ] || continue
    type=$(aws ecr describe-images --repository-name "${REPOSITORY_URI#*/}" --image-ids "imageTag=$name" \
      ${account:+--registry-id "$account"} --output text --query 'imageDetails[0].imageManifestMediaType')
    if [ "$type" != application/vnd.docker.distribution.manifest.v2+json ]; then
      echo "Error: $REPOSITORY_URI:$name has a manifest of type $type, which SageMaker may refuse, so the tag $2 was" \
        "not moved. Build with Docker's buildx plugin, or turn off its containerd image store." >&2
      exit 1
    fi
  done
}

push "$SERVING_IMAGE" "$commit-serving" latest-serving
echo "Pushed $REPOSITORY_URI:$commit-serving, also as latest-serving."

# `submit --stack` chooses among the builds' moving tags by the instance type, and then names the digest.
push "$IMAGE" "$tag" "latest-$TORCH_BUILD" latest
echo "Pushed $REPOSITORY_URI:$tag, also as latest-$TORCH_BUILD and latest."
echo "Give the SageMaker SDK a commit's tag, since the next push moves the others."
[ "$TORCH_BUILD" != cpu ] || echo "That image cannot use a GPU. For one that can: make push TORCH_BUILD=cu126"
