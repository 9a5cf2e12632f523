# Build from the repository's root, with `make image`. BASE may be any Debian with Python 3.11 or later.
ARG BASE=python:3.11.13-slim-bookworm

FROM ${BASE} AS wheel
COPY pyproject.toml README.md /src/
COPY code /src/code
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /src

# `make image-serving`: it predicts with a model's ONNX export on a CPU, and has neither torch nor transformers.
FROM ${BASE} AS serving
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY container/requirements-serving.txt /opt/bertsmith/pins/
# What goes is only for building on these libraries, or is Arrow's network protocol.
RUN python3 -m venv /opt/venv \
    && pip install --no-deps -r /opt/bertsmith/pins/requirements-serving.txt \
    && site=$(echo /opt/venv/lib/python3*/site-packages) \
    && rm -rf "$site"/pyarrow/include "$site"/pyarrow/tests "$site"/pyarrow/*flight* "$site"/numpy/*/tests \
        "$site"/onnxruntime/transformers "$site"/onnxruntime/capi/libonnxruntime.so*
COPY --from=wheel /wheels /opt/bertsmith/wheels
RUN pip install --no-deps --no-index /opt/bertsmith/wheels/*.whl
ENV PYTHONUNBUFFERED=1 BERTSMITH_HOST=0.0.0.0
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 8080
ENTRYPOINT ["bertsmith"]
CMD ["serve"]

# sagemaker-training comes as source, with a C extension.
FROM ${BASE} AS toolkit
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY container/requirements.txt /tmp/
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip wheel --use-pep517 --no-deps --wheel-dir /wheels -c /tmp/requirements.txt sagemaker-training

# The gigabytes come first, so that a change to our code pushes none of them again. All that follows starts from
# these layers, which a build can take from the last image that was pushed.
FROM ${BASE} AS runtime
# Only the `compile` setting needs one.
ARG COMPILER=no
RUN if [ "${COMPILER}" = yes ]; then \
        apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*; \
    fi
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY --from=toolkit /wheels /tmp/requirements.txt /opt/bertsmith/pins/
RUN python3 -m venv /opt/venv \
    && pip install --no-deps -r /opt/bertsmith/pins/requirements.txt /opt/bertsmith/pins/*.whl
# cpu, cu126 (from V100 to H100; driver 525) or cu130 (from T4 to Blackwell; driver 580).
ARG TORCH_BUILD=cpu
ARG TORCH_VERSION=2.13.0
# A wheel in pip's find-links folder spares the download. PyPI's own torch is the CUDA 13 build, and === keeps pip
# from taking a local +cpu wheel for it. The version is pinned, in the variable.
# hadolint ignore=DL3013
RUN wheel="torch==${TORCH_VERSION}+${TORCH_BUILD}" \
    && if [ "${TORCH_BUILD}" = cu130 ]; then \
        pip install "torch===${TORCH_VERSION}"; \
    else \
        pip install --no-index "$wheel" \
        || pip install --index-url "https://download.pytorch.org/whl/${TORCH_BUILD}" "$wheel"; \
    fi \
    && python -c "import torch; assert torch.__version__.endswith('+${TORCH_BUILD}'), torch.__version__"

FROM runtime AS package
COPY --from=wheel /wheels /wheels
RUN pip install --no-deps /wheels/*.whl && pip check
# Hub names, separated by spaces. A baked model needs no network at run time.
ARG MODELS="sentence-transformers/all-MiniLM-L6-v2 intfloat/e5-small-v2"
RUN python -m bertsmith.models.hub /models "${MODELS}"

FROM runtime
# Not under /opt/ml, where SageMaker's mounts would hide them.
COPY --from=package /models /opt/bertsmith/models
COPY --from=package /wheels /opt/bertsmith/wheels
ENV PYTHONUNBUFFERED=1 \
    BERTSMITH_BAKED_MODELS=/opt/bertsmith/models \
    BERTSMITH_HOST=0.0.0.0 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN pip install --no-deps --no-index /opt/bertsmith/wheels/*.whl
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 8080
# The exec form makes bertsmith PID 1, which is where SageMaker sends SIGTERM.
ENTRYPOINT ["bertsmith"]
CMD ["train"]
