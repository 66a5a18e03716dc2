// The back end that a test program checks. The suites in this folder are linked once with the real
// devices and once with the emulator.
#pragma once

#include "tests/kernels/cases.h"

namespace blockscale {

Backend& DeviceUnderTest();

bool IsEmulated();

// If not empty, the one kernel to test.
const std::string& OnlyKernel();

// How many cases a kernel has taken in this process.
inline int cases_served = 0;

// Calls check(result) with what `operation` gives under each kernel of Args that takes it.
// A GEMM's check is also given the kernel.
template <typename Args, typename Operation, typename Check>
void ForEachKernel(const Operation& operation, const Check& check) {
  int served = 0;
  for (const Kernel<Args>& kernel : DeviceUnderTest().kernels<Args>()) {
    if (!OnlyKernel().empty() && kernel.name != OnlyKernel()) continue;
    // On a real device, a kernel that may hang gets a process of its own.
    if (kernel.only_if_named && OnlyKernel().empty() && !IsEmulated()) continue;
    auto result = operation(HostOperations(DeviceUnderTest(), kernel.name));
    if (absl::IsUnimplemented(result.status())) continue;
    SCOPED_TRACE("kernel " + kernel.name);
    if constexpr (std::is_same_v<Args, GemmArgs>) {
      check(result, kernel);
    } else {
      check(result);
    }
    ++served;
  }
  cases_served += served;
  EXPECT_TRUE(served > 0 || !OnlyKernel().empty()) << "no kernel took the case";
}

// Expects every kernel to give the reference's bytes, or its refusal.
template <typename Args, typename Operation>
void ExpectAsReference(const Operation& operation) {
  const auto expected = operation(Reference());
  ForEachKernel<Args>(operation, [&](const auto& actual) {
    ASSERT_EQ(actual.status(), expected.status());
    if (expected.ok()) {
      EXPECT_TRUE(Same(*actual, *expected));
    }
  });
}

}  // namespace blockscale
