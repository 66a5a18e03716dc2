# From the repository's root:
#   docker build -f deploy/Dockerfile --build-arg VARIANT=cpu -t blockscale:0.1.0-cpu .
# VARIANT is cpu, cuda or rocm. A variant's two bases must be the same release of Debian or Ubuntu.
ARG VARIANT=cpu
ARG CPU_BASE=debian:12-slim
ARG CUDA_BUILD_BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG CUDA_BASE=nvidia/cuda:13.0.1-runtime-ubuntu24.04
ARG ROCM_BUILD_BASE=rocm/dev-ubuntu-24.04:7.1.1-complete
ARG ROCM_BASE=rocm/dev-ubuntu-24.04:7.1.1-complete

FROM ${CPU_BASE} AS cpu-build-base
ENV BACK_ENDS="-DBLOCKSCALE_CUDA=OFF -DBLOCKSCALE_HIP=OFF"
FROM ${CPU_BASE} AS cpu-base

FROM ${CUDA_BUILD_BASE} AS cuda-build-base
ENV BACK_ENDS="-DCMAKE_REQUIRE_FIND_PACKAGE_CUDAToolkit=ON -DBLOCKSCALE_HIP=OFF"
FROM ${CUDA_BASE} AS cuda-base

FROM ${ROCM_BUILD_BASE} AS rocm-build-base
ENV BACK_ENDS="-DBLOCKSCALE_CUDA=OFF -DBLOCKSCALE_HIP=ON"
FROM ${ROCM_BASE} AS rocm-base

FROM ${VARIANT}-build-base AS build
WORKDIR /src
COPY scripts/setup scripts/
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends ccache dpkg-dev file \
    && scripts/setup
COPY . .
RUN --mount=type=cache,target=/ccache \
    export CCACHE_DIR=/ccache CCACHE_BASEDIR=/src \
      CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache \
    && cmake -S . -B build -G Ninja -DBLOCKSCALE_TESTS=OFF $BACK_ENDS \
    && cmake --build build --parallel "$(nproc)" --target package

FROM ${VARIANT}-base
RUN --mount=type=bind,from=build,source=/src/build,target=/packages \
    apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
      ca-certificates /packages/blockscale_*.deb \
    && apt-get clean && rm -r /var/lib/apt/lists/*
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
EXPOSE 50051 50052 9464
ENTRYPOINT ["blockscale-server"]
