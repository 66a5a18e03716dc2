set(CMAKE_UNITY_BUILD OFF)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/blockscale/v1)
set(sources ${generated}/tensor.pb.cc ${generated}/blockscale.pb.cc ${generated}/blockscale.grpc.pb.cc)
set(protos blockscale/v1/tensor.proto blockscale/v1/blockscale.proto)
add_custom_command(
  OUTPUT ${sources}
  COMMAND protobuf::protoc -I. --cpp_out=${CMAKE_CURRENT_BINARY_DIR} ${protos}
  COMMAND protobuf::protoc -I. --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> blockscale/v1/blockscale.proto
  DEPENDS ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  VERBATIM)

add_library(blockscale_proto credentials.cc region_socket.cc translate.cc wire.cc ${sources})
target_include_directories(blockscale_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_link_libraries(blockscale_proto PUBLIC blockscale_format absl::synchronization gRPC::grpc++ protobuf::libprotobuf
  PRIVATE absl::time OpenSSL::SSL)
target_compile_definitions(blockscale_proto PUBLIC BLOCKSCALE_VERSION="${PROJECT_VERSION}")

# An object library, because nothing refers to it: linking it registers the descriptor.
set(health_source ${CMAKE_CURRENT_BINARY_DIR}/grpc/health/v1/health.pb.cc)
add_custom_command(
  OUTPUT ${health_source}
  COMMAND protobuf::protoc -I. --cpp_out=${CMAKE_CURRENT_BINARY_DIR} grpc/health/v1/health.proto
  DEPENDS grpc/health/v1/health.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  VERBATIM)
add_library(blockscale_health_descriptor OBJECT ${health_source})
target_include_directories(blockscale_health_descriptor SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(blockscale_health_descriptor PUBLIC protobuf::libprotobuf)
