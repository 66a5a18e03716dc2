# The CPU image. With the arguments in cuda.args or rocm.args it is that GPU's instead:
#   docker build -f deploy/Dockerfile $(cat deploy/cuda.args) -t blockscale:0.1.0-cuda .
# The two bases must be the same release of Debian or Ubuntu.
ARG BUILD_BASE=debian:12-slim
ARG BASE=debian:12-slim

FROM ${BUILD_BASE} AS build
WORKDIR /src
COPY scripts/setup scripts/
RUN scripts/setup
COPY . .
ARG BACK_END=-DBLOCKSCALE_CUDA=OFF
RUN --mount=type=cache,target=/ccache \
    export CCACHE_DIR=/ccache CCACHE_BASEDIR=/src LANG=C.UTF-8 \
      CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache \
    && cmake -S . -B build -G Ninja -DBLOCKSCALE_TESTS=OFF $BACK_END \
    && cmake --build build --parallel "$(nproc)" --target package

FROM ${BASE}
RUN --mount=type=bind,from=build,source=/src/build,target=/packages \
    apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
      ca-certificates /packages/blockscale_*.deb \
    && apt-get clean && rm -r /var/lib/apt/lists/*
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
EXPOSE 50051 50052 9464
ENTRYPOINT ["blockscale-server"]
