// Runs the device suites on the emulated GPU. Usage: emulator_test [gtest flags] CHIP
#include "kernels/gpu/gpu_backend.h"
#include "tests/emulator/emulator.h"
#include "tests/kernels/device.h"

namespace blockscale {

Backend& DeviceUnderTest() {
  static const std::unique_ptr<Backend> backend = Must(NewGpuBackend(0));
  return *backend;
}

bool IsEmulated() { return true; }

const std::string& OnlyKernel() {
  static const std::string none;
  return none;
}

}  // namespace blockscale

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (argc == 2) emulator::Imitate(argv[1]);
  return RUN_ALL_TESTS();
}
