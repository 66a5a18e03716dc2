// A back end whose quantize kernel, for more than one row, runs until it is let go.
#pragma once

#include <thread>

#include "kernels/reference/reference_backend.h"

namespace blockscale {

inline std::unique_ptr<Backend> NewHeldBackend(
    const std::atomic<bool>& holding, std::function<void()> then = [] {}) {
  std::unique_ptr<Backend> backend = NewReferenceBackend();
  Kernel<QuantizeArgs>& kernel = backend->kernels<QuantizeArgs>().front();
  kernel.run = [&holding, then = std::move(then), run = kernel.run](Stream& stream,
                                                                    const QuantizeArgs& args) {
    while (holding && args.input.rows > 1 && !stream.cancelled())
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    then();
    return stream.cancelled() ? absl::CancelledError("") : run(stream, args);
  };
  return backend;
}

}  // namespace blockscale
