// Quantizes 1, -2, 3 and 448 on the server at argv[1], and prints the codes and the scale.
#include <cstdio>

#include "client/cpp/client.h"
#include "proto/tuning.h"

using namespace blockscale;

absl::Status Quantize(const std::string& address) {
  const float values[] = {1, -2, 3, 448};
  const ByteSpan bytes(reinterpret_cast<const uint8_t*>(values), sizeof values);
  BS_ASSIGN_OR_RETURN(const Client client, Client::Connect(address));
  BS_ASSIGN_OR_RETURN(const Recipe recipe, Resolve({.format = Format::kMxfp8}));
  OwnedTensor output = OwnedTensor::Zeros(TensorSpec::Quantized(recipe, {1, 4}));
  BS_RETURN_IF_ERROR(
      client.Quantize(TensorRef::Plain(DType::kFp32, {1, 4}, bytes), recipe, output.Buffers()));
  for (const auto& part : output.parts.values) {
    for (const uint8_t byte : part) std::printf("%02X", byte);
  }
  return absl::OkStatus();
}

int main(int, char** argv) {
  TuneProcess();
  const absl::Status status = Quantize(argv[1]);
  if (!status.ok()) std::puts(status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
