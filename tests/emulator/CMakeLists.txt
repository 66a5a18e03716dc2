# The GPU sources as plain C++, against this folder's stand-ins for the vendor's headers.
set_source_files_properties(${BLOCKSCALE_GPU_SOURCES} PROPERTIES LANGUAGE CXX)
add_library(emulated_gpu OBJECT ${BLOCKSCALE_GPU_SOURCES} cublaslt_model.cc emulator.cc runtime.cc)
target_include_directories(emulated_gpu BEFORE PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
# A misaligned vector access is a fault on a GPU, so it is one here.
set(sanitizers -fsanitize=address,alignment,shift -fno-sanitize-recover=all)
target_compile_options(emulated_gpu PRIVATE ${sanitizers} -O1 -fno-strict-aliasing)
target_link_options(emulated_gpu INTERFACE ${sanitizers})
target_link_libraries(emulated_gpu PUBLIC blockscale_kernels Boost::context)

add_executable(emulator_test emulator_main.cc gpu_gemm_test.cc gpu_host_test.cc gpu_sharing_test.cc)
target_compile_options(emulator_test PRIVATE ${sanitizers})
target_link_libraries(emulator_test PRIVATE emulated_gpu device_suites)

# Hopper's kernels are checked at wave size 32, and Blackwell's library modes in the other run.
add_suite(gpu_kernels_emulated_wave32 emulator_test --gtest_filter=-Large.* 32 9)
add_suite(gpu_kernels_emulated_wave64 emulator_test --gtest_filter=-Large.* 64 10)

add_executable(emulated_server_test gpu_server_test.cc)
target_link_libraries(emulated_server_test PRIVATE emulated_gpu test_server GTest::gtest_main)
add_suite(gpu_server_emulated emulated_server_test)
