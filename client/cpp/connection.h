// What is behind a Client: single RPCs with their retries, and many at once.
#pragma once

#include "client/cpp/servers.h"
#include "client/cpp/shared_regions.h"
#include "proto/translate.h"

namespace blockscale {

class Connection {
 public:
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const std::string& address,
                                                          const ClientOptions& options);
  // What a client has in common with its siblings.
  struct Shared;
  explicit Connection(std::shared_ptr<Shared> shared) : shared_(std::move(shared)) {}
  std::shared_ptr<Connection> Sibling() const { return std::make_shared<Connection>(shared_); }

  // Decodes a reply, and returns the figures in it.
  using Reader = std::function<absl::StatusOr<const v1::Figures*>(grpc::ByteBuffer&)>;
  // Tries again, until the timeout, while a server says that it is busy; and if the route allows,
  // elsewhere when one is lost.
  absl::Status Call(const char* method, const grpc::ByteBuffer& request, const Route& route,
                    const Reader& read);

  // Runs task(0) to task(count - 1), several at a time. After a failure it starts no more, and
  // returns the error of the first in order.
  absl::Status RunAll(int64_t count, const std::function<absl::Status(int64_t)>& task) const;
  // Runs `work` again if it fails because a server has lost the tensors that it had uploaded.
  absl::Status SurvivingRestarts(const std::function<absl::Status()>& work);
  std::future<absl::Status> RunAsync(std::function<absl::Status()> work) const;

  // The most bytes in a band of these buffers. It is larger if they all lie in shared memory.
  int64_t BandBytesFor(const std::vector<ByteSpan>& buffers) const;
  bool InGpu(ByteSpan bytes) const;

  // A handle's spec never changes, so the latest are remembered.
  absl::StatusOr<TensorSpec> SpecOf(const std::string& handle,
                                    const std::function<absl::StatusOr<TensorSpec>()>& ask) const;

  const ClientOptions& options() const;
  int64_t band_bytes() const { return options().band_bytes; }
  SharedRegions& regions() const;
  Usage usage() const;

 private:
  absl::Status NoAnswer(const absl::Status& status) const;
  void Record(const v1::Figures& figures);

  const std::shared_ptr<Shared> shared_;
  mutable std::mutex mutex_;
  Usage usage_;
  std::atomic<int64_t> rpcs_ = 0;
  std::atomic<int64_t> retries_ = 0;
};

std::vector<ByteSpan> BuffersOf(const TensorRef& input, const TensorBuffers& output = {});

// The bands of a matrix, each as large as `limit` allows when it costs `bytes_of`.
inline BandGrid BandsOf(Extent whole, Extent alignment, int64_t limit,
                        const std::function<int64_t(Extent)>& bytes_of) {
  return {whole, LargestBand(whole, alignment, limit, bytes_of)};
}

// The tensor without its other direction, which then need not travel or constrain the bands.
TensorRef OnlyDirection(const TensorRef& tensor, Direction direction);

}  // namespace blockscale
