#include "client/cli/progress.h"

#include <unistd.h>

#include <iostream>

#include "absl/strings/str_format.h"
#include "kernels/format/status.h"

namespace blockscale::cli {

Progress::Progress() : on_terminal_(isatty(STDERR_FILENO) != 0) {}

void Progress::Begin(const std::string& tensor, int64_t bytes) {
  tensor_ = Quoted(tensor);
  done_ += std::exchange(current_, bytes);
}

void Progress::Update(double share) {
  const Clock::time_point now = Clock::now();
  if (!on_terminal_ || total_ == 0 || now - last_drawn_ < std::chrono::milliseconds(200)) return;
  last_drawn_ = now;
  visible_ = true;
  const double fraction = (static_cast<double>(done_) + share * static_cast<double>(current_)) /
                          static_cast<double>(total_);
  const double elapsed = std::chrono::duration<double>(now - start_).count();
  std::cerr << absl::StrFormat("\r\x1b[K%3.0f%%, %.0f s left: %.56s", 100 * fraction,
                               elapsed * (1 - fraction) / std::max(fraction, 1e-6), tensor_);
}

void Progress::Clear() {
  if (std::exchange(visible_, false)) std::cerr << "\r\x1b[K";
}

}  // namespace blockscale::cli
