// Which GEMM kernel the GPU back end picks, and what it keeps of a resident operand.
#include "kernels/gpu/gpu_backend.h"
#include "kernels/pack_cache.h"
#include "tests/emulator/emulator.h"
#include "tests/kernels/cases.h"

namespace blockscale {
namespace {

class GpuGemm : public testing::Test {
 protected:
  ~GpuGemm() override {
    emulator::major = major_;
    emulator::has_cublaslt = true;
    emulator::largest_allocation = SIZE_MAX;
  }

  // Runs values x transpose(values), and returns the kernel that served.
  std::string Run(int major, const HostTensor& values, const char* recipe,
                  const KernelChoice& choice = {}, PackCache* packs = nullptr) {
    emulator::major = major;
    const std::unique_ptr<Backend>& backend = backends_.emplace_back(Must(NewGpuBackend(0)));
    const auto stream = Must(backend->NewStream());
    Runner runner(*backend, *stream, choice);
    const HostQuantized tensor = Must(Reference().Quantize(values, RecipeOf(recipe)));
    QuantizedView view{tensor.recipe, tensor.shape};
    for (const Part part : kParts) view.parts[part] = Must(runner.In(tensor.parts[part]));
    HostTensor output = HostTensor::Zeros(DType::kFp32, {values.shape[0], values.shape[0]});
    Must(runner.Gemm({.a = view,
                      .b = {{view, packs}},
                      .output = output.ViewAt(Must(runner.Out(output.bytes)))}));
    Must(runner.Finish());
    EXPECT_LT(RelativeError(output, Must(Reference().Gemm({tensor, {tensor}}))), 1e-5);
    return runner.kernel_used();
  }

  const int major_ = emulator::major;
  std::vector<std::unique_ptr<Backend>> backends_;
  const HostTensor values_ = Normal({24, 64});
};

TEST_F(GpuGemm, EachChipGetsItsBestExactKernel) {
  EXPECT_EQ(Run(9, Normal({16, 64}), "format=nvfp4"), "gpu-skinny");
  EXPECT_EQ(Run(9, values_, "format=fp8-block block=128x128"), "cublaslt-native");
  EXPECT_EQ(Run(9, values_, "format=nvfp4"), "cublaslt-bf16");
  EXPECT_EQ(Run(10, values_, "format=nvfp4"), "cublaslt-native");
  EXPECT_EQ(Run(10, values_, "format=mxfp8"), "cublaslt-native");
  EXPECT_EQ(Run(10, values_, "format=mxfp4"), "cublaslt-bf16");
  EXPECT_EQ(Run(8, values_, "format=fp8-block"), "cublaslt-bf16");
  EXPECT_EQ(Run(8, values_, "format=fp8-block scale-type=fp32"), "cublaslt-fp32");
  emulator::has_cublaslt = false;
  EXPECT_EQ(Run(9, values_, "format=fp8-block"), "gpu-tiles");
}

TEST_F(GpuGemm, WithoutRoomForTheLibraryAKernelThatNeedsNoneServes) {
  emulator::largest_allocation = 1 << 20;
  EXPECT_EQ(Run(9, values_, "format=nvfp4"), "gpu-tiles");
}

TEST_F(GpuGemm, OurHopperKernelRunsOnlyIfNamed) {
  EXPECT_EQ(Run(9, values_, "format=fp8-block", {"hopper-wgmma"}), "hopper-wgmma");
  EXPECT_EQ(Run(9, values_, "format=mxfp4", {"hopper-wgmma"}), "cublaslt-bf16");
}

TEST_F(GpuGemm, Mxfp8IsRebasedOnlyIfThatLosesNothing) {
  HostTensor values = Constant({24, 64}, 1.125F);
  values.Set(3, 40, 448 * 0x1p6F);
  EXPECT_EQ(Run(9, values, "format=mxfp8"), "cublaslt-rebased");
  values.Set(3, 40, 448 * 0x1p7F);  // Beside this, 1.125 needs a bit below E4M3's smallest.
  EXPECT_EQ(Run(9, values, "format=mxfp8"), "cublaslt-bf16");
}

TEST_F(GpuGemm, AResidentOperandIsPackedOnceOrWithoutRoomEachTime) {
  const auto owner = Must(NewGpuBackend(0));
  int allocations = 0;
  TensorPacks packs([&](int64_t bytes) {
    ++allocations;
    return owner->Allocate(bytes);
  });
  Run(9, values_, "format=nvfp4", {}, &packs);
  const int after_first = allocations;
  EXPECT_GT(after_first, 0);
  Run(9, values_, "format=nvfp4", {}, &packs);
  EXPECT_EQ(allocations, after_first);

  TensorPacks full([](int64_t) { return absl::ResourceExhaustedError(""); });
  EXPECT_EQ(Run(9, values_, "format=nvfp4", {}, &full), "cublaslt-bf16");
}

}  // namespace
}  // namespace blockscale
