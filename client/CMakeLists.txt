add_library(blockscale_client
  cpp/client.cc cpp/connection.cc cpp/gemm.cc cpp/many.cc cpp/quantize.cc cpp/resident.cc
  cpp/security.cc cpp/servers.cc cpp/shared_regions.cc cpp/transfer.cc)
target_link_libraries(blockscale_client PUBLIC blockscale_proto PRIVATE absl::cleanup)

add_library(blockscale_files
  checkpoint/files.cc checkpoint/safetensors.cc checkpoint/strict_json.cc checkpoint/tensor_file.cc)
target_link_libraries(blockscale_files PUBLIC blockscale_format PRIVATE nlohmann_json::nlohmann_json)

add_executable(blockscale
  cli/child_server.cc cli/describe_verbs.cc cli/flags.cc cli/gemm_verb.cc cli/join_verbs.cc
  cli/main.cc cli/progress.cc cli/quantize_verbs.cc cli/report.cc cli/session.cc cli/steps.cc)
target_link_libraries(blockscale PRIVATE
  blockscale_client blockscale_files absl::str_format CLI11::CLI11 nlohmann_json::nlohmann_json)

add_subdirectory(load)
