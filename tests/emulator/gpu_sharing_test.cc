// The GPU back end's pinning, export and import.
#include <cuda_runtime.h>

#include "kernels/gpu/gpu_backend.h"
#include "tests/kernels/cases.h"

namespace blockscale {
namespace {

using absl::StatusCode;

constexpr int64_t kBytes = int64_t{2} << 20;

class GpuSharing : public testing::Test {
 protected:
  ~GpuSharing() override {
    emulator::can_register = true;
    EXPECT_FALSE(backend->broken());
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
    EXPECT_EQ(emulator::NowShared().imports, 0);
    EXPECT_EQ(emulator::NowShared().registered, 0);
  }

  absl::StatusOr<std::unique_ptr<ImportedMemory>> ImportAt(int64_t offset, int64_t bytes) const {
    return backend->Import({exported->handles().memory, offset, exported->handles().event}, bytes);
  }

  Bytes Read(const uint8_t* device, int64_t count) const {
    Bytes bytes(count);
    Must(stream->CopyOut(bytes.data(), device, count));
    return bytes;
  }

  const std::unique_ptr<Backend> backend = Must(NewGpuBackend(0));
  const std::unique_ptr<Stream> stream = Must(backend->NewStream());
  const std::unique_ptr<ExportedMemory> exported = Must(backend->Export(kBytes));
  alignas(4096) std::array<uint8_t, 4096> page{1, 2, 3};
};

TEST_F(GpuSharing, QueuedCopiesTakeHostMemoryWhileItIsPinned) {
  EXPECT_THAT(stream->Copy(exported->data(), page.data(), 3),
              Refused(StatusCode::kInternal, "copying"));
  const std::shared_ptr<void> pin = Must(backend->Pin(page));
  Must(stream->Copy(exported->data(), page.data(), 3));
  EXPECT_EQ(Read(exported->data(), 3), (Bytes{1, 2, 3}));
  EXPECT_EQ(emulator::NowShared().registered, 1);
  EXPECT_EQ(Must(backend->Pin({})), nullptr);
}

TEST_F(GpuSharing, MemoryThatCannotBePinnedIsStillCopied) {
  emulator::can_register = false;
  EXPECT_THAT(backend->Pin(page), Refused(StatusCode::kResourceExhausted, "pinning"));
  Must(stream->Copy(exported->data(), page.data(), 3));
  EXPECT_EQ(Read(exported->data(), 3), (Bytes{1, 2, 3}));
}

TEST_F(GpuSharing, AnImporterSeesWhatWasQueuedBeforeTheAnnouncement) {
  const auto imported = Must(ImportAt(100, 3));
  const auto producer = Must(backend->NewStream());
  Must(producer->Zero(exported->data() + 100, 3));
  Must(producer->Synchronize());
  Must(producer->CopyIn(exported->data() + 100, page.data(), 3));
  Must(exported->Announce(*producer));
  Must(producer->Zero(exported->data() + 100, 1));
  EXPECT_EQ(Read(imported->data(), 3), (Bytes{0, 0, 0}));
  Must(imported->OrderAfterExporter(*stream));
  EXPECT_EQ(Read(imported->data(), 3), (Bytes{1, 2, 3}));
}

TEST_F(GpuSharing, NeedsNoEventAndNoAnnouncement) {
  Must(Must(backend->Import({exported->handles().memory}, 1))->OrderAfterExporter(*stream));
  Must(Must(ImportAt(0, 1))->OrderAfterExporter(*stream));
  EXPECT_EQ(stream->Synchronize(), absl::OkStatus());
}

TEST_F(GpuSharing, RegionsOfOneAllocationCloseOneByOne) {
  auto first = Must(ImportAt(0, 16));
  const auto last = Must(ImportAt(kBytes - 16, 16));
  EXPECT_EQ(last->data() - first->data(), kBytes - 16);
  first.reset();
  EXPECT_EQ(emulator::NowShared().imports, 1);
}

TEST_F(GpuSharing, RefusesARangeOutsideTheAllocation) {
  EXPECT_TRUE(ImportAt(0, kBytes).ok());
  EXPECT_TRUE(ImportAt(kBytes, 0).ok());
  const std::pair<int64_t, int64_t> ranges[] = {
      {0, kBytes + 1}, {1, kBytes},    {kBytes + 1, 0},        {-1, 1},        {1, -1},
      {INT64_MAX, 1},  {1, INT64_MAX}, {INT64_MAX, INT64_MAX}, {INT64_MIN, 0}, {INT64_MIN, -1}};
  for (const auto& [offset, bytes] : ranges) {
    EXPECT_THAT(ImportAt(offset, bytes), RefusedFor("which has 2097152")) << offset << " " << bytes;
  }
}

TEST_F(GpuSharing, RefusesMalformedAndStaleHandles) {
  const IpcHandles good = exported->handles();
  const IpcHandles stale = Must(backend->Export(1))->handles();
  EXPECT_THAT(backend->Import({}, 1), RefusedFor("memory handle has 0 bytes; one of " +
                                                 backend->info().backend + " has 64"));
  EXPECT_THAT(backend->Import({good.memory + "x"}, 1), RefusedFor("memory handle has 65 bytes"));
  EXPECT_THAT(backend->Import({good.memory, 0, "x"}, 1), RefusedFor("event handle has 1 bytes"));
  EXPECT_THAT(backend->Import(stale, 1),
              Refused(StatusCode::kFailedPrecondition, "opening the memory handle"));
  EXPECT_THAT(backend->Import({good.memory, 0, stale.event}, 1),
              Refused(StatusCode::kFailedPrecondition, "opening the event handle"));
}

TEST_F(GpuSharing, ExportsWholeBlocksOrSaysWhyNot) {
  const auto empty = Must(backend->Export(0));
  EXPECT_TRUE(backend->Import(empty->handles(), kBytes).ok());
  EXPECT_THAT(backend->Export(int64_t{1} << 40), Refused(StatusCode::kResourceExhausted, "share"));
  EXPECT_THAT(backend->Export(INT64_MAX), RefusedFor("cannot share"));
  EXPECT_THAT(backend->Export(-1), RefusedFor("cannot share"));
}

}  // namespace
}  // namespace blockscale
