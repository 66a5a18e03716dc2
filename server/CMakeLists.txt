add_library(blockscale_server
  address.cc admission.cc amax_operation.cc attach_operation.cc authenticator.cc batch_operation.cc
  call.cc call_io.cc convert_operation.cc dequantize_operation.cc describe_operation.cc endpoint.cc
  execution.cc fair_queue.cc flags.cc forecast.cc gemm_operation.cc listener.cc log.cc
  memory_limit.cc metrics.cc names.cc operands.cc program.cc quantize_operation.cc quota.cc
  region.cc regions.cc resident_operations.cc server.cc service.cc source.cc store.cc tls_files.cc
  tokens.cc)
target_link_libraries(blockscale_server
  PUBLIC blockscale_kernels blockscale_proto
  PRIVATE blockscale_cpu absl::cleanup CLI11::CLI11 gRPC::grpc++_reflection
          nlohmann_json::nlohmann_json OpenSSL::Crypto prometheus-cpp::pull spdlog::spdlog)

add_executable(blockscale-server main.cc)
target_link_libraries(blockscale-server PRIVATE
  blockscale_server blockscale_devices blockscale_health_descriptor)
