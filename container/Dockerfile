# Build from the repository's root, with `make image`. BASE may be any Debian with Python 3.11 or later.
ARG BASE=python:3.11.13-slim-bookworm

FROM ${BASE} AS libraries
# sagemaker-training comes as source, with a C extension.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY container/requirements.txt /tmp/
RUN pip install --no-deps -r /tmp/requirements.txt
# cpu, cu126 (from V100 to H100; driver 525) or cu130 (from T4 to Blackwell; driver 580).
ARG TORCH_BUILD=cpu
ARG TORCH_VERSION=2.13.0
# A wheel in pip's find-links folder spares the download. The version is pinned, in the variable.
# hadolint ignore=DL3013
RUN wheel="torch==${TORCH_VERSION}+${TORCH_BUILD}" \
    && { pip install --no-index "$wheel" \
         || pip install --index-url "https://download.pytorch.org/whl/${TORCH_BUILD}" "$wheel"; }

# The gigabytes come first and alone, so that a change to our code pushes none of them again. All that follows
# starts from these layers, which a build can take from the last image that was pushed.
FROM ${BASE} AS runtime
# Only the `compile` setting needs one.
ARG COMPILER=no
RUN if [ "${COMPILER}" = yes ]; then \
        apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*; \
    fi
COPY --from=libraries /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

FROM runtime AS package
COPY pyproject.toml README.md /src/
COPY code /src/code
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /src \
    && pip install --no-cache-dir --no-deps /wheels/*.whl && pip check
# Hub names, separated by spaces. A baked model needs no network at run time.
ARG MODELS=sentence-transformers/all-MiniLM-L6-v2
RUN python -m bertsmith.models.bake /models "${MODELS}"

FROM runtime
# Not under /opt/ml, where SageMaker's mounts would hide them.
COPY --from=package /models /opt/bertsmith/models
COPY --from=package /wheels /opt/bertsmith/wheels
ENV PYTHONUNBUFFERED=1 \
    BERTSMITH_BAKED_MODELS=/opt/bertsmith/models \
    BERTSMITH_HOST=0.0.0.0 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN pip install --no-cache-dir --no-deps --no-index /opt/bertsmith/wheels/*.whl
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 8080
# The exec form makes bertsmith PID 1, which is where SageMaker sends SIGTERM.
ENTRYPOINT ["bertsmith"]
CMD ["train"]
