// A real server on the emulated GPU, through the C++ client. The emulator refuses a queued copy of
// memory that is not pinned, and aborts if memory or an event goes away while it is in use.
#include <thread>

#include "kernels/gpu/gpu_backend.h"
#include "tests/emulator/emulator.h"
#include "tests/server/test_server.h"

namespace blockscale {
namespace {

constexpr int64_t kRegionBytes = 1 << 20;

// Gives out pieces of a region, each `skew` bytes past a multiple of 16.
class Carver {
 public:
  Carver(std::span<uint8_t> region, int skew) : region_(region), skew_(skew) {}

  std::span<uint8_t> Take(int64_t bytes) {
    const int64_t offset = RoundUp(used_, 16) + skew_;
    used_ = offset + bytes;
    return region_.subspan(offset, bytes);
  }
  TensorBuffers Take(const TensorSpec& spec) {
    TensorBuffers buffers;
    for (const Part part : kParts) buffers[part] = Take(spec.PartBytes()[part]);
    return buffers;
  }

 private:
  std::span<uint8_t> region_;
  int skew_;
  int64_t used_ = 0;
};

TensorRef RefTo(const TensorSpec& spec, const TensorBuffers& buffers) {
  TensorRef ref{spec};
  for (const Part part : kParts) ref.parts[part] = buffers[part];
  return ref;
}

class GpuServer : public testing::Test {
 protected:
  // Quantizes and dequantizes within `region`, once `write` has put the input there.
  void RoundTrip(std::span<uint8_t> region, int skew,
                 const std::function<void(std::span<uint8_t>)>& write) const {
    SCOPED_TRACE(skew);
    std::ranges::fill(region, 0);
    Carver carver(region, skew);
    const TensorBuffers plain = carver.Take(RefOf(input).spec);
    const TensorBuffers quantized = carver.Take(RefOf(expected).spec);
    const std::span<uint8_t> restored = carver.Take(std::ssize(input.bytes));
    write(plain[Part::kData]);
    Must(client.Quantize(RefTo(RefOf(input).spec, plain), recipe, quantized));
    const TensorRef result = RefTo(RefOf(expected).spec, quantized);
    EXPECT_TRUE(Same(ToHost(result), expected));
    Must(client.Dequantize(result, input.dtype, restored));
    EXPECT_TRUE(Same(Bytes(restored.begin(), restored.end()),
                     Must(Reference().Dequantize(expected, input.dtype)).bytes));
  }

  void RoundTripOnHost(std::span<uint8_t> region, int skew) const {
    RoundTrip(region, skew,
              [&](std::span<uint8_t> to) { std::ranges::copy(input.bytes, to.begin()); });
  }

  const TestServer server{{.gpu_ipc = true}, Must(NewGpuBackend(0))};
  const Client client = server.NewClient(16 << 10);
  const Recipe recipe = RecipeOf("format=nvfp4 columnwise=transposed");
  const HostTensor input = Normal({150, 200});
  const HostQuantized expected = Must(Reference().Quantize(input, recipe));
  const std::unique_ptr<Backend> own_gpu = Must(NewGpuBackend(0));
};

TEST_F(GpuServer, InlineBandsPassThroughPinnedMemory) {
  Bytes memory(kRegionBytes);
  RoundTripOnHost(memory, 0);
  EXPECT_GT(client.usage().rpcs, 6);
  EXPECT_THAT(client.usage().last_kernel, testing::StartsWith("gpu-"));
}

TEST_F(GpuServer, ResidentTensorsComeBackWhole) {
  const std::string handle =
      Must(client.QuantizeResident(Must(client.Upload(RefOf(input))), recipe));
  EXPECT_TRUE(Same(ToHost(Must(client.Download(handle)).Ref()), expected));
}

TEST_F(GpuServer, SharedMemoryIsPinnedWhileItIsAttached) {
  SharedMemory shared = Must(client.AllocateShared(kRegionBytes - 1));
  EXPECT_EQ(emulator::NowShared().registered, 1);
  for (const int skew : {0, 4}) RoundTripOnHost(shared.bytes, skew);
  shared = {};
  for (int waits = 0; emulator::NowShared().registered != 0 && waits < 10'000; ++waits)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  EXPECT_EQ(emulator::NowShared().registered, 0);
}

TEST_F(GpuServer, SharedMemoryThatCannotBePinnedStillWorks) {
  emulator::can_register = false;
  const SharedMemory shared = Must(client.AllocateShared(kRegionBytes));
  RoundTripOnHost(shared.bytes, 0);
  emulator::can_register = true;
}

TEST_F(GpuServer, ACallInGpuMemoryWaitsForTheClientsStream) {
  const auto memory = Must(own_gpu->Export(kRegionBytes));
  const auto stream = Must(own_gpu->NewStream());
  IpcHandles handles = memory->handles();
  handles.offset = 4096;
  SharedMemory shared =
      Must(client.ShareGpuMemory({memory->data() + handles.offset, kRegionBytes / 2}, handles));
  for (const int skew : {0, 4}) {
    // The emulator runs this copy only when something waits for it.
    RoundTrip(shared.bytes, skew, [&](std::span<uint8_t> to) {
      Must(stream->CopyIn(to.data(), input.bytes.data(), std::ssize(to)));
      Must(memory->Announce(*stream));
    });
  }
  EXPECT_EQ(emulator::NowShared().imports, 1);
  shared = {};
  EXPECT_EQ(emulator::NowShared().imports, 0);
}

TEST_F(GpuServer, GpuMemoryMayBeFreedAsSoonAsItIsDropped) {
  const auto memory = Must(own_gpu->Export(kRegionBytes));
  const std::span<uint8_t> bytes(memory->data(), 64);
  std::ranges::fill(bytes, 0);
  for (int round = 0; round < 200; ++round) {
    SharedMemory shared = Must(client.ShareGpuMemory(bytes, memory->handles()));
    Must(client.Amax(TensorRef::Plain(DType::kBf16, {1, 32}, bytes), recipe));
    shared = {};
    ASSERT_EQ(emulator::NowShared().imports, 0) << round;
  }
}

TEST_F(GpuServer, BadGpuMemoryHarmsOnlyThatCall) {
  const auto memory = Must(own_gpu->Export(kRegionBytes));
  const std::span<uint8_t> bytes(memory->data(), kRegionBytes);
  EXPECT_THAT(client.ShareGpuMemory(bytes, {memory->handles().memory, INT64_MAX}),
              RefusedFor("do not lie within"));
  const IpcHandles stale = Must(own_gpu->Export(1))->handles();
  EXPECT_THAT(client.ShareGpuMemory(bytes, stale),
              Refused(absl::StatusCode::kFailedPrecondition, "opening the memory handle"));
  const SharedMemory shared = Must(client.ShareGpuMemory(bytes, memory->handles()));
  RoundTripOnHost(shared.bytes, 0);
}

TEST_F(GpuServer, GpuMemoryIsRefusedUnlessTheOperatorAllowsIt) {
  const TestServer by_default(server::Limits{}, Must(NewGpuBackend(0)));
  const auto memory = Must(own_gpu->Export(kRegionBytes));
  EXPECT_THAT(by_default.NewClient().ShareGpuMemory({memory->data(), 16}, memory->handles()),
              Refused(absl::StatusCode::kPermissionDenied, "--gpu-ipc"));
  EXPECT_EQ(emulator::NowShared().imports, 0);
}

}  // namespace
}  // namespace blockscale
