// What Gemm takes and refuses, through a stock stub.
#include <cmath>
#include <future>

#include "tests/server/test_server.h"

namespace blockscale {
namespace {

class GemmApi : public testing::Test {
 protected:
  GemmApi() {
    Write(Constant({4, 32}, 1), "format=mxfp8 columnwise=transposed", request_.mutable_a());
    Write(Constant({2, 32}, 0.5), "format=mxfp4", request_.mutable_b());
    request_.set_dtype(v1::DTYPE_FP32);
  }

  static void Write(const HostTensor& values, const char* recipe, v1::QuantizedTensor* message) {
    WriteTensor(RefOf(Must(Reference().Quantize(values, RecipeOf(recipe)))), message);
  }

  static std::vector<float> Floats(ByteSpan bytes) {
    std::vector<float> values(bytes.size() / 4);
    for (size_t i = 0; i < values.size(); ++i) values[i] = LoadAt<float>(bytes.data(), i);
    return values;
  }

  TestServer server_;
  v1::GemmRequest request_;
};

TEST_F(GemmApi, AStridedOutputHasZerosBetweenItsRows) {
  request_.set_output_row_stride(3);
  request_.set_alpha(2);
  WriteTensor(RefOf(TensorOf(DType::kFp16, {2}, {1, -1})), request_.mutable_bias());
  const v1::Tensor output = Must(server_.Call(&Stub::Gemm, request_)).output();
  EXPECT_EQ(output.row_stride(), 3);
  EXPECT_THAT(Floats(BytesOf(output.data())),
              testing::ElementsAre(33, 31, 0, 33, 31, 0, 33, 31, 0, 33, 31, 0));
}

TEST_F(GemmApi, AResidentOutputAccumulatesInPlace) {
  const Client client = server_.NewClient();
  const std::string total = Must(client.Upload(RefOf(Constant({4, 2}, 1, DType::kFp32))));
  request_.mutable_c()->set_handle(total);
  request_.mutable_resident()->set_into(total);
  for (int i = 0; i < 3; ++i) Must(server_.Call(&Stub::Gemm, request_));
  EXPECT_EQ(Floats(Must(client.Download(total)).parts[Part::kData]), std::vector<float>(8, 49));
}

TEST_F(GemmApi, OverlappingAccumulationsLoseNoUpdate) {
  const Client client = server_.NewClient();
  const std::string total = Must(client.Upload(RefOf(Constant({512, 512}, 0, DType::kFp32))));
  request_.Clear();
  Write(Constant({512, 32}, 1), "format=mxfp8", request_.mutable_a());
  Write(Constant({512, 32}, 0.5), "format=mxfp8", request_.mutable_b());
  request_.set_dtype(v1::DTYPE_FP32);
  request_.mutable_c()->set_handle(total);
  request_.mutable_resident()->set_into(total);
  std::vector<std::future<absl::Status>> calls(8);
  for (auto& call : calls) {
    call = std::async(std::launch::async, [&] {
      absl::Status status = absl::AbortedError("");
      while (absl::IsAborted(status)) status = server_.Call(&Stub::Gemm, request_).status();
      return status;
    });
  }
  for (auto& call : calls) EXPECT_EQ(call.get(), absl::OkStatus());
  EXPECT_THAT(Floats(Must(client.Download(total)).parts[Part::kData]), testing::Each(8 * 16));
}

TEST_F(GemmApi, WhatDoesNotFitIsRefusedByName) {
  const char* const rht = "format=nvfp4 columnwise=transposed rht=true";
  const auto groups = [](v1::GemmRequest& r, std::initializer_list<int64_t> counts) {
    r.mutable_group_rows()->Assign(counts.begin(), counts.end());
  };
  const std::pair<const char*, std::function<void(v1::GemmRequest&)>> cases[] = {
      {"K differs: columnwise a [4,32] has 4, and rowwise b [2,32] has 32",
       [](auto& r) { r.set_a_direction(v1::DIRECTION_COLUMNWISE); }},
      {"rht differs: b has it and a does not",
       [&](auto& r) {
         Write(Constant({32, 2}, 1), rht, r.mutable_b());
         r.set_b_direction(v1::DIRECTION_COLUMNWISE);
       }},
      {"b: direction is columnwise, but the tensor has no",
       [](auto& r) { r.set_b_direction(v1::DIRECTION_COLUMNWISE); }},
      {"one of a and plain_a", [](auto& r) { r.clear_a(); }},
      {"exactly one of b and experts", [](auto& r) { *r.add_experts() = r.b(); }},
      {"a: it is quantized already",
       [](auto& r) { r.mutable_a_recipe()->set_format(v1::FORMAT_MXFP8); }},
      {"plain_a has NaN at [0,0]",
       [](auto& r) {
         WriteTensor(RefOf(Constant({4, 32}, NAN)), r.mutable_plain_a());
         r.mutable_a_recipe()->set_format(v1::FORMAT_MXFP8);
       }},
      {"beta is 1, but there is no c", [](auto& r) { r.set_beta(1); }},
      {"alpha is nan", [](auto& r) { r.set_alpha(NAN); }},
      {"c is bf16 [2,4]", [](auto& r) { WriteTensor(RefOf(Constant({2, 4}, 1)), r.mutable_c()); }},
      {"c: data has 0 bytes",
       [](auto& r) { WriteSpec(TensorSpec::Plain(DType::kBf16, {4, 2}), r.mutable_c()); }},
      {"bias is bf16 [4]", [](auto& r) { WriteTensor(RefOf(Constant({4}, 1)), r.mutable_bias()); }},
      {"group_rows: they add up to 3, and a has 4 rows", [&](auto& r) { groups(r, {1, 2}); }},
      {"group_rows: one is -1", [&](auto& r) { groups(r, {-1, 5}); }},
      {"2 group_rows need [2,N,K]", [&](auto& r) { groups(r, {2, 2}); }},
      {"expert 1: format is mxfp8, not mxfp4",
       [&](auto& r) {
         groups(r, {2, 2});
         r.mutable_experts()->AddAllocated(r.release_b());
         Write(Constant({2, 32}, 1), "format=mxfp8", r.add_experts());
       }},
      {"output_row_stride: row stride is 1", [](auto& r) { r.set_output_row_stride(1); }},
  };
  for (const auto& [message, change] : cases) {
    v1::GemmRequest request = request_;
    change(request);
    EXPECT_THAT(server_.Call(&Stub::Gemm, request), RefusedFor(message));
  }
}

TEST(Packs, CountAgainstTheBudgetAndGiveWayToTensors) {
  std::unique_ptr<Backend> backend = NewReferenceBackend();
  std::atomic<int> made = 0;
  Kernel<GemmArgs>& kernel = backend->kernels<GemmArgs>().front();
  kernel.run = [&, run = kernel.run](Stream& stream, const GemmArgs& args) {
    const auto fill = [&](Pack&) {
      made += args.any().b.packs != nullptr ? 1 : 0;
      return absl::OkStatus();
    };
    BS_RETURN_IF_ERROR(args.workspace->Packed(args.any().b.packs, "form", 600'000, fill).status());
    return run(stream, args);
  };
  TestServer server({.resident_budget_bytes = 1 << 20}, std::move(backend));
  const Client client = server.NewClient();
  const HostTensor values = Constant({2, 32}, 1);
  const std::string input = Must(client.Upload(RefOf(values)));
  const std::string weights = Must(client.QuantizeResident(input, RecipeOf("format=mxfp8")));
  const auto packs_after_gemm = [&] {
    Bytes output(8);
    Must(client.GemmResident(RefOf(values), {weights}, {}, output));
    return made.load();
  };
  EXPECT_EQ(packs_after_gemm(), 1);
  EXPECT_EQ(packs_after_gemm(), 1);
  EXPECT_GT(Must(client.DescribeServer()).resident_bytes(), 600'000);
  Must(client.QuantizeResident(input, RecipeOf("format=mxfp8"), weights));
  EXPECT_EQ(packs_after_gemm(), 2);
  Must(client.Release(Must(client.Upload(RefOf(Constant({300, 1024}, 1))))));
  EXPECT_EQ(packs_after_gemm(), 3);
}

}  // namespace
}  // namespace blockscale
