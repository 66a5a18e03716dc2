add_library(test_cases kernels/cases.cc)
target_link_libraries(test_cases PUBLIC blockscale_kernels GTest::gmock)

# The suites that any back end must pass.
add_library(device_suites OBJECT kernels/property_test.cc)
target_link_libraries(device_suites PUBLIC test_cases)

add_executable(device_test kernels/device_main.cc)
target_link_libraries(device_test PRIVATE device_suites blockscale_devices)
add_test(NAME cpu_kernels COMMAND device_test cpu)
add_subdirectory(emulator)
