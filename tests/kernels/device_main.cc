// Usage: device_test [gtest flags] DEVICE [KERNEL], or device_test DEVICE --list-kernels.
#include <iostream>
#include <set>

#include "kernels/devices.h"
#include "tests/kernels/device.h"

namespace blockscale {
namespace {

std::unique_ptr<Backend> backend;
std::string only_kernel;

int Run(const std::vector<std::string>& arguments) {
  auto opened = OpenDevice(arguments.empty() ? "cpu" : arguments[0], {.pooled_bytes = 0});
  if (!opened.ok()) {
    std::cerr << opened.status().message() << "\n";
    return 1;
  }
  backend = *std::move(opened);
  const std::set<std::string> names = backend->KernelNames();
  int exit_code = 0;
  only_kernel = arguments.size() > 1 ? arguments[1] : "";
  if (only_kernel == "--list-kernels") {
    std::cout << absl::StrJoin(names, "\n") << "\n";
  } else if (only_kernel.empty() || names.contains(only_kernel)) {
    exit_code = RUN_ALL_TESTS();
    if (!only_kernel.empty() && cases_served == 0) {
      std::cerr << only_kernel << " declined every case\n";
      exit_code = 1;
    }
  } else {
    std::cerr << "no kernel is called " << Quoted(only_kernel) << "\n";
    exit_code = 1;
  }
  backend.reset();  // Before a GPU runtime's own exit handlers.
  return exit_code;
}

}  // namespace

Backend& DeviceUnderTest() { return *backend; }
bool IsEmulated() { return false; }
const std::string& OnlyKernel() { return only_kernel; }

}  // namespace blockscale

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  return blockscale::Run({argv + 1, argv + argc});
}
