add_executable(blockscale-bench kernel_bench.cc)
target_link_libraries(blockscale-bench PRIVATE blockscale_devices benchmark::benchmark TBB::tbb)
