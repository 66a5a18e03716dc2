// What one RPC does, in the steps that every call passes through (call.h).
#pragma once

#include <mutex>

#include "kernels/runner.h"
#include "proto/translate.h"
#include "server/store.h"

namespace blockscale::server {

// What all operations share.
struct Environment {
  Backend& backend;
  Store& store;
  const Limits limits;
  const KernelChoice kernel;
  std::mutex gemm_test_mutex;
  std::optional<absl::Status> gemm_test_result;
};

class Operation {
 public:
  virtual ~Operation() = default;

  // Validates the request and sets the members below. It runs on a gRPC thread, so it allocates
  // nothing in proportion to a tensor and touches no device.
  virtual absl::Status Plan() = 0;
  // Each of these runs only if the one before it succeeded, and the call is still wanted.
  virtual absl::Status StageIn(Runner& /*runner*/) { return absl::OkStatus(); }
  virtual absl::Status Run(Runner& /*runner*/) { return absl::OkStatus(); }
  // After the outputs have been copied out. This alone may change what a handle reads as.
  virtual absl::Status Commit() { return absl::OkStatus(); }

  bool needs_worker = true;  // If not, Plan has done everything.
  int64_t reply_bytes = 0;
  int64_t scratch_bytes = 0;
  std::string format;   // For metrics; empty if none applies.
  std::string subject;  // For the log, such as "bf16 [4,32]".

 protected:
  void Concerns(const TensorSpec& spec) {
    subject = ToString(spec);
    if (spec.recipe) format = NameOf(spec.recipe->format);
  }
};

// The request and the reply outlive the operation.
std::unique_ptr<Operation> NewOperation(Environment&, const v1::QuantizeRequest&,
                                        v1::QuantizeResponse&);
std::unique_ptr<Operation> NewOperation(Environment&, const v1::DequantizeRequest&,
                                        v1::DequantizeResponse&);
std::unique_ptr<Operation> NewOperation(Environment&, const v1::GemmRequest&, v1::GemmResponse&);
std::unique_ptr<Operation> NewOperation(Environment&, const v1::ConvertRequest&,
                                        v1::ConvertResponse&);
std::unique_ptr<Operation> NewOperation(Environment&, const v1::AmaxRequest&, v1::AmaxResponse&);
std::unique_ptr<Operation> NewOperation(Environment&, const v1::DescribeRequest&,
                                        v1::DescribeResponse&);
std::unique_ptr<Operation> NewOperation(Environment&, const v1::UploadRequest&,
                                        v1::UploadResponse&);
std::unique_ptr<Operation> NewOperation(Environment&, const v1::DownloadRequest&,
                                        v1::DownloadResponse&);
std::unique_ptr<Operation> NewOperation(Environment&, const v1::ReleaseRequest&,
                                        v1::ReleaseResponse&);

template <typename Request, typename Response>
class OperationOn : public Operation {
 public:
  OperationOn(Environment& environment, const Request& request, Response& response)
      : environment_(environment), request_(request), response_(response) {}

 protected:
  Environment& environment_;
  const Request& request_;
  Response& response_;
};

}  // namespace blockscale::server
