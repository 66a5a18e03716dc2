add_executable(blockscale-bench kernel_bench.cc)
target_link_libraries(blockscale-bench PRIVATE blockscale_devices benchmark::benchmark TBB::tbb)

add_executable(blockscale-gemm-bench gemm_bench.cc gemm_problem.cc)
target_link_libraries(blockscale-gemm-bench PRIVATE blockscale_devices benchmark::benchmark ${CMAKE_DL_LIBS})
