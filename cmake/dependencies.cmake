# Everything comes from the system; scripts/setup installs it on Debian and Ubuntu.
find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(TBB CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)

# Protobuf's own package is right for current releases; Debian 12 ships none.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)

if(BLOCKSCALE_TESTS)
  find_package(CURL REQUIRED)
  find_package(GTest CONFIG REQUIRED)
  find_package(Boost CONFIG REQUIRED COMPONENTS context)
  find_package(benchmark CONFIG REQUIRED)
endif()
