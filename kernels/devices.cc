#include "kernels/devices.h"

#include "kernels/cpu/cpu_backend.h"
#include "kernels/reference/reference_backend.h"

#ifdef BLOCKSCALE_WITH_CUDA
#include "kernels/gpu/gpu_backend.h"
#endif

namespace blockscale {
namespace {

absl::StatusOr<std::unique_ptr<Backend>> OpenGpu(const std::string& vendor,
                                                 [[maybe_unused]] const DeviceOptions& options) {
#ifdef BLOCKSCALE_WITH_CUDA
  if (vendor == "cuda") return NewGpuBackend(options.pooled_bytes);
#endif
  return absl::UnavailableError(absl::StrCat("this build has no ", vendor, " back end"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenDevice(const std::string& device,
                                                    const DeviceOptions& options) {
  if (device == "cpu") return NewCpuBackend();
  if (device == "reference") return NewReferenceBackend();
  if (device == "cuda" || device == "hip")
    return Within("device " + device, OpenGpu(device, options));
  if (device != "auto") {
    return Invalid("device ", Quoted(device), " is not one of auto, cpu, cuda, hip, reference");
  }
  absl::StatusOr<std::unique_ptr<Backend>> gpu = OpenGpu("cuda", options);
  if (gpu.ok()) return gpu;
  if (options.on_no_gpu) options.on_no_gpu(gpu.status());
  return NewCpuBackend();
}

}  // namespace blockscale
