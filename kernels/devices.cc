#include "kernels/devices.h"

#include "kernels/cpu/cpu_backend.h"
#include "kernels/gpu/gpu_backend.h"
#include "kernels/reference/reference_backend.h"

namespace blockscale {
namespace {

// BLOCKSCALE_GPU names the build's one GPU back end. An empty `vendor` takes it, whichever it is.
absl::StatusOr<std::unique_ptr<Backend>> OpenGpu(const std::string& vendor,
                                                 [[maybe_unused]] const DeviceOptions& options) {
#ifdef BLOCKSCALE_GPU
  if (vendor.empty() || vendor == BLOCKSCALE_GPU) return NewGpuBackend(options.pooled_bytes);
#endif
  return absl::UnavailableError(
      absl::StrCat("this build has no ", vendor.empty() ? "GPU" : vendor, " back end"));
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
  absl::StatusOr<std::unique_ptr<Backend>> gpu = OpenGpu("", options);
  if (gpu.ok()) return gpu;
  if (options.on_no_gpu) options.on_no_gpu(gpu.status());
  return NewCpuBackend();
}

}  // namespace blockscale
