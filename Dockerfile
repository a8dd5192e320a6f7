# Targets:
#   operator    the Kubernetes operator
#   demo        a worker with JAX and the digits example
#   worker-gpu  a worker with CuPy and the CUDA libraries
#   worker      the dispatcher and the workers, and a base for your own pipelines (the default)
#
# Each target installs its dependencies before the wheel, so a source edit rebuilds the last layers only.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS base
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
RUN useradd --uid 65532 --user-group --no-log-init --home-dir /tmp --shell /usr/sbin/nologin feedline
COPY pyproject.toml hack/install-dependencies /opt/feedline/
RUN python /opt/feedline/install-dependencies

FROM base AS wheel
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY runtime runtime
COPY operator operator
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM base AS operator
RUN python /opt/feedline/install-dependencies operator
COPY --from=wheel /wheel /opt/feedline/
RUN pip install --no-deps /opt/feedline/*.whl
USER 65532:65532
ENTRYPOINT ["feedline-operator"]

FROM base AS demo
RUN python /opt/feedline/install-dependencies demo
COPY --from=wheel /wheel /opt/feedline/
RUN pip install --no-deps /opt/feedline/*.whl
COPY examples/digits /app
ENV PYTHONPATH=/app
WORKDIR /app
USER 65532:65532
CMD ["feedline", "--help"]

FROM base AS worker-gpu
RUN python /opt/feedline/install-dependencies cuda
COPY --from=wheel /wheel /opt/feedline/
RUN pip install --no-deps /opt/feedline/*.whl
# NVIDIA_VISIBLE_DEVICES is left to the device plugin: "all" would expose GPUs that the pod was not given.
# GKE mounts the node's driver in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PYTHONPATH=/app
WORKDIR /app
USER 65532:65532
CMD ["feedline", "--help"]

FROM base AS worker
COPY --from=wheel /wheel /opt/feedline/
RUN pip install --no-deps /opt/feedline/*.whl
ENV PYTHONPATH=/app
WORKDIR /app
USER 65532:65532
CMD ["feedline", "--help"]
