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

add_library(blockscale_proto translate.cc ${sources})
target_include_directories(blockscale_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(blockscale_proto PUBLIC blockscale_format gRPC::grpc++ protobuf::libprotobuf)
target_compile_definitions(blockscale_proto PUBLIC BLOCKSCALE_VERSION="${PROJECT_VERSION}")
