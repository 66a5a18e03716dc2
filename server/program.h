// blockscale-server, but for the devices that it can open.
#pragma once

#include "kernels/devices.h"

namespace blockscale::server {

using DeviceOpener = absl::StatusOr<std::unique_ptr<Backend>> (*)(const std::string&,
                                                                  const DeviceOptions&);

// Returns the exit status.
int RunProgram(int argc, char** argv, DeviceOpener open_device);

}  // namespace blockscale::server
