add_library(blockscale_format
  format/band.cc format/gemm_plan.cc
  format/maxima.cc format/option_text.cc format/options.cc format/peers.cc
  format/scale_layout.cc format/shape.cc format/shard.cc format/status.cc format/storage.cc
  format/tensor.cc)
target_include_directories(blockscale_format PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
# The byte contract rounds after every operation, and the rules are inline.
target_compile_options(blockscale_format PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
target_link_libraries(blockscale_format PUBLIC absl::status absl::statusor absl::strings)

add_library(blockscale_kernels
  gemm_call.cc gemm_oracle.cc host_backend.cc host_tensor.cc memory_pool.cc pack_cache.cc
  reference/reference_backend.cc runner.cc samples.cc self_test.cc)
target_link_libraries(blockscale_kernels PUBLIC blockscale_format)

add_library(blockscale_cpu
  cpu/amax.cc cpu/cpu_backend.cc cpu/dequantize.cc cpu/gemm.cc cpu/quantize.cc cpu/tiles.cc)
target_link_libraries(blockscale_cpu PUBLIC blockscale_kernels PRIVATE hwy::hwy TBB::tbb)
# The kernels assume vectors of a size known at compile time.
target_compile_definitions(blockscale_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_SSE4|HWY_NEON|HWY_EMU128|HWY_SCALAR))")
# Nothing reads floating-point exception flags; saying so lets loops with selects vectorise.
target_compile_options(blockscale_cpu PRIVATE -fno-trapping-math -fopenmp-simd)

add_library(blockscale_devices devices.cc)
target_link_libraries(blockscale_devices PUBLIC blockscale_cpu)

# The tests build these again for the emulator.
set(gpu_sources
  gpu/amax.cu gpu/dequantize_rows.cu gpu/gemm_skinny.cu gpu/gemm_tiles.cu gpu/pack.cu
  gpu/quantize_rows.cu gpu/quantize_tiles.cu gpu/runs.cu
  gpu/gpu_backend.cc gpu/gpu_stream.cc gpu/sharing.cc
  cuda/cublaslt_gemm.cc cuda/hopper_gemm.cu)
list(TRANSFORM gpu_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(BLOCKSCALE_GPU_SOURCES ${gpu_sources} PARENT_SCOPE)

if(BLOCKSCALE_WITH_CUDA)
  add_library(blockscale_cuda ${gpu_sources} cuda/cublaslt.cc)
  target_compile_options(blockscale_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${BLOCKSCALE_NVCC_FLAGS}>")
  # The static runtime finds the driver when first used, so the server starts without one.
  target_link_libraries(blockscale_cuda PUBLIC blockscale_kernels PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
  target_link_libraries(blockscale_devices PRIVATE blockscale_cuda)
  target_compile_definitions(blockscale_devices PRIVATE BLOCKSCALE_WITH_CUDA)
endif()
