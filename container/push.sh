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
registry=${REPOSITORY_URI%%/*}
if [[ $registry =~ \.ecr\.([a-z0-9-]+)\.amazonaws\. ]]; then
  export AWS_REGION=${BASH_REMATCH[1]} AWS_DEFAULT_REGION=${BASH_REMATCH[1]}
fi
commit=${CODEBUILD_RESOLVED_SOURCE_VERSION:-}
commit=${commit:0:12}
commit=${commit:-$(git describe --always --abbrev=12 --dirty --exclude '*')}
tag=$commit-torch$TORCH_VERSION-$TORCH_BUILD

# First, so that a missing permission costs seconds.
aws ecr get-login-password | docker login --username AWS --password-stdin "$registry"

make test
export DOCKER_DEFAULT_PLATFORM=linux/amd64 # SageMaker's, even from an Arm laptop
make image CACHE_FROM="$REPOSITORY_URI"
make smoke

for name in "$commit-serving" latest-serving; do
  docker tag "$SERVING_IMAGE" "$REPOSITORY_URI:$name"
  docker push "$REPOSITORY_URI:$name"
done
echo "Pushed $REPOSITORY_URI:$commit-serving, also as latest-serving."

# `submit --stack` chooses among the builds' moving tags by the instance type.
for name in "$tag" "latest-$TORCH_BUILD" latest; do
  docker tag "$IMAGE" "$REPOSITORY_URI:$name"
  docker push "$REPOSITORY_URI:$name"
done
echo "Pushed $REPOSITORY_URI:$tag, also as latest-$TORCH_BUILD and latest."
[ "$TORCH_BUILD" != cpu ] || echo "That image cannot use a GPU. For one that can: make push TORCH_BUILD=cu126"
