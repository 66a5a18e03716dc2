// Batches, futures, and calls on shared memory.
#include <cmath>

#include "tests/server/test_server.h"

namespace blockscale {
namespace {

class Many : public testing::Test {
 protected:
  void AddRandom(int count, Extent largest) {
    Random random(count);
    while (count > 0) {
      const Recipe recipe = RandomRecipe(random);
      const HostTensor input = RandomInput(random, recipe, RandomShape(random, largest));
      const auto expected = Reference().Quantize(input, recipe);
      if (!expected.ok()) continue;
      expected_.push_back(*expected);
      outputs_.push_back(OwnedTensor::Zeros(RefOf(*expected).spec));
      items_.push_back({RefOf(inputs_.emplace_back(input)), recipe, outputs_.back().Buffers()});
      --count;
    }
  }

  void ExpectOutputs() const {
    for (size_t i = 0; i < items_.size(); ++i)
      EXPECT_TRUE(Same(ToHost(outputs_[i].Ref()), expected_[i])) << i;
  }

  TestServer server_;
  std::deque<HostTensor> inputs_;
  std::deque<HostQuantized> expected_;
  std::deque<OwnedTensor> outputs_;
  std::vector<QuantizeItem> items_;
};

TEST_F(Many, SmallTensorsShareCallsAndLargeOnesGoInBands) {
  AddRandom(150, {20, 100});
  AddRandom(4, {400, 400});
  const Client client = server_.NewClient(100'000);
  Must(client.QuantizeMany(items_));
  ExpectOutputs();
  EXPECT_LT(client.usage().rpcs, 75);

  std::deque<Bytes> restored;
  std::vector<DequantizeItem> items;
  for (const OwnedTensor& tensor : outputs_) {
    restored.emplace_back(TensorSpec::Plain(DType::kFp32, tensor.spec.shape).TotalBytes());
    items.push_back({tensor.Ref(), DType::kFp32, restored.back()});
  }
  Must(client.DequantizeMany(items));
  for (size_t i = 0; i < items.size(); ++i) {
    const Direction direction = FirstDirection(expected_[i].recipe);
    EXPECT_TRUE(Same(restored[i],
                     Must(Reference().Dequantize(expected_[i], DType::kFp32, direction)).bytes));
  }
}

TEST_F(Many, AnErrorNamesTheCallersItem) {
  AddRandom(60, {20, 100});
  const HostTensor bad = Constant({1, 32}, NAN);
  OwnedTensor output = OwnedTensor::Zeros(TensorSpec::Quantized(RecipeOf("format=mxfp8"), {1, 32}));
  items_[57] = {RefOf(bad), output.spec.recipe.value(), output.Buffers()};
  EXPECT_THAT(server_.NewClient(20'000).QuantizeMany(items_),
              RefusedFor("item 57: input has NaN at [0,0]"));
}

TEST_F(Many, AStockStubBatchesDifferentOperations) {
  const HostTensor input = Normal({4, 64});
  const HostQuantized expected = Must(Reference().Quantize(input, RecipeOf("format=nvfp4")));
  v1::BatchRequest request;
  *request.add_items()->mutable_quantize() = QuantizeRequestOf(input, expected.recipe);
  v1::GemmRequest& gemm = *request.add_items()->mutable_gemm();
  WriteTensor(RefOf(expected), gemm.mutable_a());
  WriteTensor(RefOf(expected), gemm.mutable_b());
  const auto reply = Must(server_.Call(&Stub::Batch, request));
  EXPECT_TRUE(Same(ToHost(RefOfMessage(reply.items(0).quantize().output())), expected));
  EXPECT_EQ(reply.items(1).gemm().output().data(),
            Must(server_.Call(&Stub::Gemm, gemm)).output().data());

  gemm.mutable_resident();
  EXPECT_THAT(server_.Call(&Stub::Batch, request), RefusedFor("item 1: resident"));
  while (request.items_size() <= kMaxBatchItems) request.add_items();
  EXPECT_THAT(server_.Call(&Stub::Batch, request), RefusedFor("limit is 4096"));
}

TEST_F(Many, FuturesOutliveTheirClientAndWriteTheCallersBuffers) {
  AddRandom(300, {20, 100});
  std::vector<std::future<absl::Status>> futures;
  {
    const Client client = server_.NewClient(2000);
    for (const QuantizeItem& item : items_)
      futures.push_back(client.QuantizeAsync(item.input, item.recipe, item.output));
  }
  for (auto& future : futures) EXPECT_EQ(future.get(), absl::OkStatus());
  ExpectOutputs();
}

TEST_F(Many, ATensorInSharedMemoryTakesOneCallAndNoBytes) {
  const Client client = server_.NewClient(10'000);
  const HostTensor input = Normal({512, 1024});
  const HostQuantized expected = Must(Reference().Quantize(input, RecipeOf("format=mxfp8")));
  const SharedMemory memory = Must(client.AllocateShared(2 << 20));
  std::ranges::copy(input.bytes, memory.bytes.begin());
  const TensorBuffers output{memory.bytes.subspan(1 << 20, 1 << 19),
                             memory.bytes.subspan(3 << 19, 1 << 14)};
  const Client counted = client.Sibling();
  Must(counted.Quantize(TensorRef::Plain(input.dtype, input.shape, memory.bytes.first(1 << 20)),
                        expected.recipe, output));
  EXPECT_TRUE(
      Same(ToHost({RefOf(expected).spec, {output[Part::kData], output[Part::kScales]}}), expected));
  EXPECT_EQ(counted.usage().rpcs, 1);
  for (const char* direction : {"request", "reply"}) {
    EXPECT_LT(server_.Metric(absl::StrCat("blockscale_message_bytes_sum{direction=\"", direction,
                                          "\",method=\"Quantize\"}")),
              1000);
  }
}

TEST_F(Many, AGemmMayAccumulateInPlaceInSharedMemory) {
  const Client client = server_.NewClient();
  const HostQuantized ones =
      Must(Reference().Quantize(Constant({8, 32}, 1), RecipeOf("format=mxfp8")));
  const SharedMemory sums = Must(client.AllocateShared(8 * 8 * 4));
  const GemmSettings settings{{.dtype = DType::kFp32},
                              TensorRef::Plain(DType::kFp32, {8, 8}, sums.bytes)};
  for (int i = 0; i < 3; ++i)
    Must(client.GemmAsync(RefOf(ones), {RefOf(ones)}, settings, sums.bytes).get());
  EXPECT_TRUE(
      Same(Bytes(sums.bytes.begin(), sums.bytes.end()), Constant({8, 8}, 96, DType::kFp32).bytes));
}

}  // namespace
}  // namespace blockscale
