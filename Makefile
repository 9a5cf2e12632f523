PYTHON ?= python3
IMAGE ?= bertsmith
SERVING_IMAGE ?= $(IMAGE)-serving
TORCH_VERSION ?= 2.13.0
# For the image: cpu, cu126 or cu130.
TORCH_BUILD ?= cpu
MODELS ?= sentence-transformers/all-MiniLM-L6-v2 intfloat/e5-small-v2
COMPILER ?= no
# For push, where REPOSITORY_URI is not set: a stack of container/pipeline.yaml.
STACK ?= bertsmith

BIN := .venv/bin
COMMA := ,
PIP := $(BIN)/pip --disable-pip-version-check

.PHONY: demo install install-sdk3 lint test test-slow test-long test-container test-gpu test-gpu-simulated soak bench bench-accuracy bench-serving \
	bench-tasks bench-scale image image-serving smoke push docs pin

demo: .venv/runtime
	CUDA_VISIBLE_DEVICES= $(BIN)/bertsmith train local_test/ml/input/data/training --out out/demo

install: .venv/dev

# TORCH_INDEX picks another build than pip's default, which on Linux is CUDA 13.
.venv/runtime: pyproject.toml container/requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "bertsmith needs Python 3.11 or later: set PYTHON.")'
	$(PYTHON) -m venv .venv
	$(PIP) install -q --no-deps -r container/requirements.txt
	$(PIP) install -q torch==$(TORCH_VERSION) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX))
	$(PIP) install -q --no-deps -e .
	touch $@

.venv/dev: .venv/runtime requirements-dev.txt
	$(PIP) install -q --no-deps -r requirements-dev.txt
	touch $@

# Version 3 of the SageMaker SDK cannot share an environment with version 2.
install-sdk3: .venv-sdk3/done

.venv-sdk3/done: requirements-sdk3.txt
	$(PYTHON) -m venv .venv-sdk3
	.venv-sdk3/bin/pip --disable-pip-version-check install -q --no-compile --no-deps -r requirements-sdk3.txt -e .
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/cfn-lint container/pipeline.yaml
	$(BIN)/hadolint --config container/hadolint.yaml container/Dockerfile
	$(if $(shell command -v shellcheck),shellcheck .ci/run container/*.sh local_test/*.sh,@echo "No shellcheck: skipped.")

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-slow: install
	$(BIN)/pytest -m "slow and not long" --numprocesses 2 --dist worksteal

# Like test-container, it needs the images first.
test-long: install install-sdk3
	BERTSMITH_IMAGE=$(IMAGE) BERTSMITH_SERVING_IMAGE=$(SERVING_IMAGE) \
		$(BIN)/pytest -m long --numprocesses 2 --dist worksteal

# Needs `make install install-sdk3 image image-serving` first, and then no network.
test-container: install install-sdk3
	BERTSMITH_IMAGE=$(IMAGE) BERTSMITH_SERVING_IMAGE=$(SERVING_IMAGE) \
		$(BIN)/pytest -m "container and not long" --numprocesses 2 --dist loadfile

soak: install
	$(BIN)/python tests/soak.py

test-gpu: install
	$(BIN)/pytest -m gpu

test-gpu-simulated: install
	$(BIN)/pytest -m gpu --simulate-gpus --numprocesses 2 --dist worksteal

bench: install
	$(BIN)/python benchmarks/speed.py $(BENCH)
	$(BIN)/python benchmarks/operations.py

# SetFit brings its own versions of transformers and its other dependencies.
.venv-setfit/done:
	$(PYTHON) -m venv .venv-setfit
	.venv-setfit/bin/pip --disable-pip-version-check install -q torch==$(TORCH_VERSION) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX))
	.venv-setfit/bin/pip --disable-pip-version-check install -q torch==$(TORCH_VERSION) setfit==1.2.0
	touch $@

bench-accuracy: install .venv-setfit/done
	$(BIN)/python benchmarks/accuracy.py $(BENCH)

bench-serving: install
	$(BIN)/python benchmarks/serving.py $(BENCH)

bench-tasks: install
	$(BIN)/python benchmarks/tasks.py $(BENCH)

bench-scale: install
	$(BIN)/python benchmarks/scale.py $(BENCH)

# These give a Docker v2 manifest; SageMaker has refused OCI ones. Only BuildKit knows oci-mediatypes.
HAS_BUILDKIT = $(findstring buildx,$(shell docker buildx version 2>/dev/null))
DOCKER_V2 = --provenance=false --output=type=docker$(if $(HAS_BUILDKIT),$(COMMA)oci-mediatypes=false)

image:
	docker build $(DOCKER_V2) --file container/Dockerfile --tag $(IMAGE) \
		--build-arg BUILDKIT_INLINE_CACHE=1 $(if $(CACHE_FROM),--cache-from $(CACHE_FROM)) \
		--build-arg TORCH_VERSION=$(TORCH_VERSION) --build-arg TORCH_BUILD=$(TORCH_BUILD) \
		--build-arg MODELS="$(MODELS)" --build-arg COMPILER=$(COMPILER) $(if $(BASE),--build-arg BASE=$(BASE)) .

image-serving:
	docker build $(DOCKER_V2) --file container/Dockerfile --target serving \
		--tag $(SERVING_IMAGE) $(if $(BASE),--build-arg BASE=$(BASE)) .

smoke: image-serving
	IMAGE=$(IMAGE) OUT=out/smoke bash local_test/train.sh --epochs 1 --min-score 0.6
	echo "My parcel never came" | docker run --rm --interactive --network none \
		--volume "$(CURDIR)/out/smoke/model:/opt/ml/model:ro" $(IMAGE) predict /opt/ml/model - --engine torch
	echo "My parcel never came" | docker run --rm --interactive --network none \
		--volume "$(CURDIR)/out/smoke/model:/opt/ml/model:ro" $(SERVING_IMAGE) predict /opt/ml/model -

push:
	IMAGE=$(IMAGE) SERVING_IMAGE=$(SERVING_IMAGE) STACK=$(STACK) TORCH_VERSION=$(TORCH_VERSION) TORCH_BUILD=$(TORCH_BUILD) bash container/push.sh

docs: install
	$(BIN)/python docs/generate.py
	$(BIN)/ruff format --quiet code/bertsmith/settings/typed.py

pin:
	$(PIP) install -q --no-deps -e .
	$(BIN)/python container/pin.py
