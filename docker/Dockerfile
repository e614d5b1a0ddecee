# Tessera, installed in /usr/local, with all that is needed to build against it. From the root of
# the checkout, for CPUs and for GPUs:
#
#   docker build -f docker/Dockerfile -t tessera .
#   docker build -f docker/Dockerfile -t tessera:cuda --build-arg VARIANT=cuda .
ARG VARIANT=cpu

FROM debian:12 AS cpu
ENV TESSERA_CUDA=OFF

FROM nvidia/cuda:13.0.0-devel-ubuntu24.04 AS cuda
ENV TESSERA_CUDA=ON
ARG NCCL=2.28.9-1+cuda13.0
RUN apt-get update && apt-get install -y --allow-change-held-packages --allow-downgrades \
    libnccl2=$NCCL libnccl-dev=$NCCL

FROM ${VARIANT}
SHELL ["/bin/bash", "-c"]
WORKDIR /opt/tessera

# A layer of its own, which a change of the sources leaves in the cache. Installing the SSH server
# makes private keys, which no layer may keep.
COPY scripts/common.sh scripts/
RUN source scripts/common.sh && \
    install_packages "${library_packages[@]}" openssh-client openssh-server && \
    rm -rf /etc/ssh/ssh_host_* /var/lib/apt/lists/*

COPY . .
RUN scripts/build && cmake --install build && ldconfig && rm -rf build

RUN useradd --create-home --shell /bin/bash tessera && install -d -m 700 -o tessera /home/tessera/keys
USER tessera
WORKDIR /home/tessera
ENV PATH=/opt/tessera/scripts:/opt/tessera/docker:$PATH
CMD ["launch", "2", "train_gpt"]
