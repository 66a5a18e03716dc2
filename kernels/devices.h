// Opens the back end that a device name asks for.
#pragma once

#include "kernels/backend.h"

namespace blockscale {

// `device` is auto, cpu, cuda, hip or reference. "auto" takes a GPU if there is one, and otherwise
// the CPU, leaving the reason in `why_not_gpu`.
absl::StatusOr<std::unique_ptr<Backend>> OpenDevice(const std::string& device,
                                                    std::string* why_not_gpu = nullptr);

}  // namespace blockscale
