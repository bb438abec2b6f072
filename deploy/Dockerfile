# docker build -f deploy/Dockerfile -t shardline .
# torch's wheels bring CUDA and NCCL; the host needs only the driver and the container toolkit.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers at run time, so the compiler stays in the image.
# Debian drops a version once it is updated, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN SHARDLINE_STRICT_BUILD=1 pip install --no-cache-dir --constraint /src/constraints.txt \
    "/src[quantize,images,onnx]"

RUN useradd --uid 1000 --create-home shardline && install --directory --owner 1000 /data
USER 1000

# As in TGI's image: downloads go to /data, the port is 80, and every visible GPU gets a shard.
ENV HF_HOME=/data PORT=80 NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and registers it nowhere.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
# The weights' digests outlive the container there, so a later start need not hash them.
ENV XDG_CACHE_HOME=/data/.cache
ENTRYPOINT ["text-generation-launcher"]
CMD ["--json-output"]
