#!/usr/bin/env bash
# Run the image on a job tree, as SageMaker would.
#
#   local_test/train.sh [FLAG VALUE ...]
#
# IMAGE names the image, INPUT the tree's input/ folder, and OUT the folder for model/ and output/.
# Set GPUS=all to use the host's GPUs.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
input=$(cd "${INPUT:-$here/ml/input}" && pwd)
out=${OUT:-$here/../out/local_test}
mkdir -p "$out/model" "$out/output"
out=$(cd "$out" && pwd)

exec docker run --rm --network none ${GPUS:+--gpus "$GPUS" --shm-size 1g} \
  --volume "$input:/opt/ml/input:ro" \
  --volume "$out/model:/opt/ml/model" \
  --volume "$out/output:/opt/ml/output" \
  "${IMAGE:-bertsmith}" train "$@"
