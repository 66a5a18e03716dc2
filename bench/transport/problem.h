// The work that every transport benchmark does: one bf16 matrix to MXFP8.
#pragma once

#include "kernels/format/tensor.h"
#include "kernels/host_tensor.h"

namespace blockscale::transport {

// The input and the output lie in one block of memory, each part on a page of its own. Where a
// function takes a stream, the block is that stream's device memory; with null it is the host's.
class Problem {
 public:
  explicit Problem(Extent extent);

  const Recipe& recipe() const { return expected_.recipe; }
  int64_t input_bytes() const { return input_.TotalBytes(); }
  int64_t output_bytes() const { return output_.TotalBytes(); }
  int64_t block_bytes() const;

  TensorRef Input(const uint8_t* block) const;
  TensorBuffers Output(uint8_t* block) const;

  // Writes the input, and a pattern over the output.
  void Fill(uint8_t* block, Stream* stream = nullptr) const;
  // Throws unless every byte of the output is the reference's.
  void Verify(const TensorBuffers& output, Stream* stream = nullptr) const;

 private:
  TensorSpec input_;
  HostTensor sample_;  // The input repeats these rows, so the reference quantizes only them.
  HostQuantized expected_;
  TensorSpec output_;
};

// A filled block in the host's ordinary memory.
Bytes HostBlock(const Problem& problem);

// The kernel, called in this process on the back end's own memory.
class DirectCall {
 public:
  DirectCall(Backend& backend, const std::string& kernel, const Problem& problem);

  void Run() { RunOn(block_); }
  void RunOn(uint8_t* block);
  void Verify() { problem_.Verify(problem_.Output(block_), stream_.get()); }

 private:
  const Problem& problem_;
  std::unique_ptr<Stream> stream_;
  Runner runner_;
  uint8_t* block_;
};

}  // namespace blockscale::transport
