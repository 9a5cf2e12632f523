# The CodeBuild project of container/pipeline.yaml runs this, and sets REPOSITORY_URI, TORCH_BUILD, MODELS and BASE.
version: 0.2

env:
  shell: bash
  variables:
    TORCH_INDEX: https://download.pytorch.org/whl/cpu # for the tests; the image has its own build

phases:
  install:
    on-failure: ABORT
    runtime-versions:
      python: "3.11"
    commands:
      - command -v shellcheck || { apt-get update -qq && apt-get install -y -qq shellcheck; }
      - make install
  # The push is in this phase, because post_build would run after a failure too.
  build:
    on-failure: ABORT
    commands:
      - make push
