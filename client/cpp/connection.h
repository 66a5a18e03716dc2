// The channel behind a Client: single calls, and many at once.
#pragma once

#include <grpcpp/grpcpp.h>

#include <mutex>

#include "blockscale/v1/blockscale.grpc.pb.h"
#include "client/cpp/client.h"
#include "proto/translate.h"

namespace blockscale {

using Stub = v1::Blockscale::Stub;

class Connection {
 public:
  Connection(const std::string& address, ClientOptions options);

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) {
    Response response;
    BS_RETURN_IF_ERROR(Retrying([&](grpc::ClientContext& context) {
      return ((*stub_).*method)(&context, request, &response);
    }));
    Record(response.figures());
    return response;
  }

  // Runs task(0) to task(count - 1), several at a time. After a failure it starts no more, and
  // returns the error of the first in order.
  absl::Status RunAll(int64_t count, const std::function<absl::Status(int64_t)>& task) const;

  // The bands of a matrix, each as large as fits a message when it costs `bytes_of`.
  BandGrid BandsOf(Extent whole, Extent alignment,
                   const std::function<int64_t(Extent)>& bytes_of) const;

  int64_t band_bytes() const { return options_.band_bytes; }
  Usage usage() const;

 private:
  // Tries again, until the timeout, while the server says that it is busy and ran nothing.
  absl::Status Retrying(const std::function<grpc::Status(grpc::ClientContext&)>& attempt);
  void Record(const v1::Figures& figures);

  const std::string address_;
  const ClientOptions options_;
  const std::unique_ptr<Stub> stub_;
  mutable std::mutex mutex_;
  Usage usage_;
  std::atomic<int64_t> rpcs_ = 0;
};

// Fills `message` with one band of a tensor, as a tensor of its own.
template <typename Message>
void WriteBand(const TensorRef& whole, const Band& band, Message* message) {
  WriteSpec(whole.spec.WithExtent(band.extent), message);
  const PerPart<Placement> placements = PlaceBand(whole.spec, band, whole.Pitch());
  for (const Part part : kParts) {
    Gather(placements[part], whole.parts[part].data(),
           AllocatePart(part, placements[part].bytes(), message).data());
  }
}

// Copies a band's parts from a reply to their places in the whole. Bands may do so concurrently.
absl::Status StoreBand(const PerPart<ByteSpan>& parts, const TensorSpec& whole, const Band& band,
                       const TensorBuffers& output);

// The tensor without its other direction, which then need not travel or constrain the bands.
TensorRef OnlyDirection(const TensorRef& tensor, Direction direction);

}  // namespace blockscale
