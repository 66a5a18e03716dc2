// Quantizes 1, -2, 3 and 448 in this process, and prints the codes and the scale.
#include <cstdio>

#include "kernels/devices.h"
#include "kernels/format/options.h"
#include "kernels/host_tensor.h"

using namespace blockscale;

absl::Status Quantize() {
  HostTensor input = HostTensor::Zeros(DType::kFp32, {1, 4});
  int column = 0;
  for (const float value : {1, -2, 3, 448}) input.Set(0, column++, value);
  BS_ASSIGN_OR_RETURN(const auto device, OpenDevice("auto"));
  BS_ASSIGN_OR_RETURN(const Recipe recipe, Resolve({.format = Format::kMxfp8}));
  BS_ASSIGN_OR_RETURN(const HostQuantized output, HostOperations(*device).Quantize(input, recipe));
  for (const Bytes& part : output.parts.values) {
    for (const uint8_t byte : part) std::printf("%02X", byte);
  }
  return absl::OkStatus();
}

int main() {
  const absl::Status status = Quantize();
  if (!status.ok()) std::puts(status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
