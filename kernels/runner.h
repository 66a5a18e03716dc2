// Runs one call's operations on a back end: stages its memory, picks kernels and queues them.
#pragma once

#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/format/storage.h"

namespace blockscale {

inline constexpr const char* kNoKernel = "none";

struct QuantizeOptions {
  bool global_scales_given = false;  // The output's global scales are already in place.
  PerDirection<const float*> block_amax;
  int64_t first_position = 0;  // These two as in QuantizeArgs; 0 columns means the input's own.
  int64_t whole_columns = 0;
};

QuantizeArgs MakeQuantizeArgs(const MatrixView& input, const QuantizedView& output,
                              const QuantizeOptions& options);

// The preferred kernel that takes `args`. If the operation has a kernel called `name`, only that.
template <typename Args>
absl::StatusOr<Kernel<Args>*> ChooseKernel(Backend& backend, const Args& args,
                                           const std::string& name = "") {
  Kernel<Args>* chosen = nullptr;
  for (Kernel<Args>& kernel : backend.kernels<Args>()) {
    if (kernel.name == name) {
      chosen = kernel.Takes(args) ? &kernel : nullptr;
      break;
    }
    if (chosen == nullptr && kernel.Takes(args)) chosen = &kernel;
  }
  if (chosen != nullptr) return chosen;
  return absl::UnimplementedError(
      absl::StrCat("no working ", backend.info().backend, " kernel takes this request"));
}

// Views given to the operations point into the back end's memory, and their sizes agree.
// Operations only queue work: results stand after Finish.
class Runner {
 public:
  // `kernel_name` is passed to ChooseKernel.
  Runner(Backend& backend, Stream& stream, std::string kernel_name = "");
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  // Where kernels find these host bytes: in place, or in a copy on the device.
  absl::StatusOr<uint8_t*> In(std::span<const uint8_t> host);
  // Where kernels write what Finish leaves in `host`.
  absl::StatusOr<uint8_t*> Out(std::span<uint8_t> host);
  void CopyOnFinish(std::span<uint8_t> host, uint8_t* device) {
    outputs_.emplace_back(host, device);
  }
  // Uninitialised memory that lasts as long as the runner.
  absl::StatusOr<uint8_t*> Scratch(int64_t bytes);
  absl::Status Finish();

  absl::Status Quantize(const MatrixView& input, const QuantizedView& output,
                        const QuantizeOptions& options = {});
  absl::Status Dequantize(const QuantizedView& input, Direction direction,
                          const MatrixView& output);
  // `maxima` holds the AmaxGrid.
  absl::Status Amax(const Recipe& recipe, const MatrixView& input, Direction direction,
                    AmaxScope scope, float* maxima);
  absl::Status Measure(const MatrixView& input, const QuantizedView& quantized, Direction direction,
                       ErrorStats* stats);
  // Merges codes and block scales into `whole`, which starts zeroed, from `first_row` down.
  absl::Status Merge(const QuantizedView& piece, int64_t first_row, const QuantizedView& whole);
  // REQUIRES: the rows of `output` are packed.
  absl::Status Gemm(const QuantizedView& a, const QuantizedView& b, const MatrixView& output);

  // Waits, then tells whether Quantize or Amax met a value that the recipe rejects.
  absl::StatusOr<bool> MetNonFinite();

  Stream& stream() { return stream_; }
  // The last kernel queued other than for Measure, or kNoKernel.
  const std::string& kernel_used() const { return kernel_used_; }

 private:
  template <typename Args>
  absl::Status Launch(const Args& args);
  absl::Status RunAmax(AmaxArgs args);
  absl::Status FindGlobalScales(const MatrixView& input, const QuantizedView& output);
  absl::StatusOr<uint32_t*> NonFiniteFlag();

  Backend& backend_;
  Stream& stream_;
  std::string kernel_name_;
  std::string kernel_used_ = kNoKernel;
  std::vector<Buffer> buffers_;
  std::vector<std::pair<std::span<uint8_t>, uint8_t*>> outputs_;
  uint8_t* non_finite_ = nullptr;
};

}  // namespace blockscale
