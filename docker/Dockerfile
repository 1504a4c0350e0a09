# From the repository's root:
#
#   docker build -f docker/Dockerfile -t dtrainer:cuda .
#   docker build -f docker/Dockerfile -t dtrainer:cuda --build-arg TORCH_INDEX=URL .
#   docker build -f docker/Dockerfile -t dtrainer:cpu --build-arg VARIANT=cpu --build-arg TORCH_INDEX=URL .
#
# URL is the index that PyTorch's install page gives for another CUDA version, or for CPU builds.
# --build-arg TORCH_VERSION=VERSION chooses another release than the one in constraints.txt.
ARG VARIANT=cuda

FROM python:3.11-slim-bookworm AS base
# torch.compile needs g++. Without libibverbs and its providers, NCCL uses TCP on an InfiniBand or RoCE network.
# Debian drops superseded versions, so pins would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers libibverbs1 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home trainer \
    && install --directory --owner=trainer --group=trainer /opt/dtrainer /workspace /workspace/runs
USER 1000:1000
WORKDIR /opt/dtrainer
RUN python3 -m venv venv
ENV PATH=/opt/dtrainer/venv/bin:$PATH
COPY --chown=1000:1000 constraints.txt ./
# Every pip command below reads this file, so none of them replaces the chosen torch.
ARG TORCH_VERSION
RUN if [ -n "${TORCH_VERSION}" ]; then sed -i "s/^torch==.*/torch==${TORCH_VERSION}/" constraints.txt; fi

# PyTorch's CUDA builds bring the CUDA libraries with them, and the container runtime adds the driver.
FROM base AS cuda
ARG TORCH_INDEX
RUN pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
# GKE mounts the driver's libraries and nvidia-smi under /usr/local/nvidia, and adds neither to a search path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PET_NPROC_PER_NODE=gpu

FROM base AS cpu
ARG TORCH_INDEX
RUN pip install --no-cache-dir --constraint constraints.txt --no-deps \
    --index-url "${TORCH_INDEX:?set this build argument to the index of PyTorch CPU builds}" torch

# hadolint ignore=DL3006
FROM ${VARIANT}
ARG EXTRAS=tensorboard,report,export,s3
WORKDIR /opt/dtrainer
COPY --chown=1000:1000 pyproject.toml README.md source/
COPY --chown=1000:1000 dtrainer source/dtrainer
RUN pip install --no-cache-dir --constraint constraints.txt "./source[${EXTRAS}]"
WORKDIR /workspace
COPY launch/configs configs
# PyTorch looks up the user's name, and an id given with `docker run --user` has none, so USER supplies one.
ENV USER=trainer \
    TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240

# tini runs as process 1 and forwards signals to torchrun. If torchrun were process 1, it would ignore them until
# its ranks have started.
ENTRYPOINT ["tini", "--", "torchrun"]
CMD ["-m", "dtrainer.launch"]
