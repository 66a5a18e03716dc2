// Which shapes other libraries take. The rules come from their sources and manuals, not from runs.
#pragma once

#include <string>
#include <vector>

#include "kernels/format/views.h"

namespace blockscale {

struct PeerVerdict {
  std::string library;
  bool accepts = false;
  std::string rule;  // The one broken or, if it accepts, what it needs besides.
};

// Whether each library would take an [M,K] tensor of this recipe, unpadded, through to a GEMM.
std::vector<PeerVerdict> AskPeers(const Recipe& recipe, Extent extent);

// The same rules as a Markdown table, for docs/formats.md.
std::string SupportTable();

}  // namespace blockscale
