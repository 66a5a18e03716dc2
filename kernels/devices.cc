#include "kernels/devices.h"

#include "kernels/cpu/cpu_backend.h"
#include "kernels/reference/reference_backend.h"

#ifdef BLOCKSCALE_WITH_CUDA
#include "kernels/gpu/gpu_backend.h"
#endif

namespace blockscale {
namespace {

absl::StatusOr<std::unique_ptr<Backend>> OpenGpu(const std::string& vendor) {
#ifdef BLOCKSCALE_WITH_CUDA
  if (vendor == "cuda") return NewGpuBackend();
#endif
  return absl::UnavailableError(absl::StrCat("this build has no ", vendor, " back end"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenDevice(const std::string& device,
                                                    std::string* why_not_gpu) {
  if (device == "cpu") return NewCpuBackend();
  if (device == "reference") return NewReferenceBackend();
  if (device == "cuda" || device == "hip") return Within("device " + device, OpenGpu(device));
  if (device != "auto") {
    return Invalid("device ", Quoted(device), " is not one of auto, cpu, cuda, hip, reference");
  }
  absl::StatusOr<std::unique_ptr<Backend>> gpu = OpenGpu("cuda");
  if (gpu.ok()) return gpu;
  if (why_not_gpu != nullptr) *why_not_gpu = std::string(gpu.status().message());
  return NewCpuBackend();
}

}  // namespace blockscale
