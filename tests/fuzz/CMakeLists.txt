# scripts/fuzz links these with libFuzzer. Other builds only compile them.
function(add_fuzzer name)
  if(BLOCKSCALE_FUZZ)
    add_executable(${name}_fuzz ${name}_fuzz.cc)
    target_link_options(${name}_fuzz PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name}_fuzz OBJECT ${name}_fuzz.cc)
  endif()
  target_link_libraries(${name}_fuzz PRIVATE ${ARGN})
endfunction()

add_fuzzer(request blockscale_server)
add_fuzzer(safetensors blockscale_files)
add_fuzzer(checkpoint blockscale_checkpoint)
