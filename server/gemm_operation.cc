#include "kernels/self_test.h"
#include "server/log.h"
#include "server/operands.h"

namespace blockscale::server {
namespace {

class GemmOperation : public OperationOn<v1::GemmRequest, v1::GemmResponse> {
 public:
  using OperationOn::OperationOn;

  absl::Status Plan() override {
    BS_ASSIGN_OR_RETURN(a_, Within("a", Operand::Read(environment_.store, request_.a())));
    BS_ASSIGN_OR_RETURN(b_, Within("b", Operand::Read(environment_.store, request_.b())));
    Concerns(b_.spec());
    subject = absl::StrCat(ToString(a_.spec()), " x ", subject);
    BS_ASSIGN_OR_RETURN(const Shape shape, GemmShapeOf(a_.spec(), b_.spec()));
    BS_RETURN_IF_ERROR(Within("a", a_.CheckSizes(Direction::kRowwise)));
    BS_RETURN_IF_ERROR(Within("b", b_.CheckSizes(Direction::kRowwise)));
    BS_ASSIGN_OR_RETURN(const auto dtype, ReadEnum<DType>("dtype", request_.dtype()));
    BS_RETURN_IF_ERROR(result_.Plan(environment_.store,
                                    TensorSpec::Plain(dtype.value_or(DType::kBf16), shape),
                                    request_, response_.mutable_output()));
    reply_bytes = result_.reply_bytes();
    return absl::OkStatus();
  }

  absl::Status StageIn(Runner& runner) override {
    std::call_once(environment_.gemm_tested, [this] {
      environment_.gemm_test_result = LogDropped(SelfTestGemm(environment_.backend));
    });
    BS_RETURN_IF_ERROR(environment_.gemm_test_result);
    BS_RETURN_IF_ERROR(a_.Stage(runner, Direction::kRowwise));
    BS_RETURN_IF_ERROR(b_.Stage(runner, Direction::kRowwise));
    return result_.Stage(runner);
  }

  absl::Status Run(Runner& runner) override {
    return runner.Gemm(a_.quantized(), b_.quantized(), result_.matrix());
  }

  absl::Status Commit() override { return result_.Commit(); }

 private:
  Operand a_;
  Operand b_;
  Result<v1::Tensor> result_;
};

}  // namespace

std::unique_ptr<Operation> NewOperation(Environment& environment, const v1::GemmRequest& request,
                                        v1::GemmResponse& response) {
  return std::make_unique<GemmOperation>(environment, request, response);
}

}  // namespace blockscale::server
