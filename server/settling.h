// Tells when files that are read again and again have changed and come to rest.
#pragma once

#include <optional>
#include <utility>

namespace blockscale::server {

template <typename Contents>
class Settling {
 public:
  // True once for each change: when it is seen for the second time, and so is not half written.
  bool IsNew(const Contents& contents) {
    if (last_ != contents) {
      last_ = contents;
      pending_ = true;
      return false;
    }
    return std::exchange(pending_, false);
  }

 private:
  std::optional<Contents> last_;
  bool pending_ = false;
};

}  // namespace blockscale::server
