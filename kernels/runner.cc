#include "kernels/runner.h"

namespace blockscale {
namespace {

bool IsEmpty(const MatrixView& matrix) { return matrix.rows == 0 || matrix.columns == 0; }

template <typename T>
uint8_t* BytesOf(T* pointer) {
  return reinterpret_cast<uint8_t*>(pointer);
}

}  // namespace

QuantizeArgs MakeQuantizeArgs(const MatrixView& input, const QuantizedView& output,
                              const QuantizeOptions& options) {
  QuantizeArgs args{.recipe = output.recipe, .input = input};
  args.first_position = options.first_position;
  args.whole_columns = options.whole_columns != 0 ? options.whole_columns : input.columns;
  for (const Direction direction : kDirections) {
    if (!Has(output.recipe, direction)) continue;
    QuantizeTarget& target = direction == Direction::kRowwise ? args.rowwise : args.columnwise;
    target = {PlaneOf(output, direction), options.block_amax[direction]};
  }
  return args;
}

Runner::Runner(Backend& backend, Stream& stream, std::string kernel_name)
    : backend_(backend), stream_(stream), kernel_name_(std::move(kernel_name)) {}

// Queued work may still use the buffers.
Runner::~Runner() { stream_.Synchronize().IgnoreError(); }

absl::StatusOr<uint8_t*> Runner::Scratch(int64_t bytes) {
  BS_ASSIGN_OR_RETURN(Buffer buffer, backend_.Allocate(bytes));
  return buffers_.emplace_back(std::move(buffer)).get();
}

absl::StatusOr<uint8_t*> Runner::In(std::span<const uint8_t> host) {
  if (backend_.info().shares_host_memory) return const_cast<uint8_t*>(host.data());
  BS_ASSIGN_OR_RETURN(uint8_t* const device, Scratch(std::ssize(host)));
  BS_RETURN_IF_ERROR(stream_.CopyIn(device, host.data(), std::ssize(host)));
  return device;
}

absl::StatusOr<uint8_t*> Runner::Out(std::span<uint8_t> host) {
  if (backend_.info().shares_host_memory) return host.data();
  BS_ASSIGN_OR_RETURN(uint8_t* const device, Scratch(std::ssize(host)));
  CopyOnFinish(host, device);
  return device;
}

absl::Status Runner::Finish() {
  for (const auto& [host, device] : std::exchange(outputs_, {})) {
    BS_RETURN_IF_ERROR(stream_.CopyOut(host.data(), device, std::ssize(host)));
  }
  return stream_.Synchronize();
}

template <typename Args>
absl::Status Runner::Launch(const Args& args) {
  BS_ASSIGN_OR_RETURN(const Kernel<Args>* kernel, ChooseKernel(backend_, args, kernel_name_));
  if constexpr (!std::is_same_v<Args, MeasureArgs>) kernel_used_ = kernel->name;
  return kernel->run(stream_, args);
}

absl::StatusOr<uint32_t*> Runner::NonFiniteFlag() {
  if (non_finite_ == nullptr) {
    BS_ASSIGN_OR_RETURN(non_finite_, Scratch(sizeof(uint32_t)));
    BS_RETURN_IF_ERROR(stream_.Zero(non_finite_, sizeof(uint32_t)));
  }
  return reinterpret_cast<uint32_t*>(non_finite_);
}

absl::StatusOr<bool> Runner::MetNonFinite() {
  uint32_t flag = 0;
  if (non_finite_ != nullptr) {
    BS_RETURN_IF_ERROR(stream_.CopyOut(BytesOf(&flag), non_finite_, sizeof flag));
  }
  return flag != 0;
}

absl::Status Runner::RunAmax(AmaxArgs args) {
  const Extent grid = AmaxGrid(args.recipe.block, args.direction, args.scope,
                               {args.input.rows, args.input.columns});
  args.count = grid.rows * grid.columns;
  const int64_t bytes = args.count * int64_t{sizeof(float)};
  if (IsEmpty(args.input) && args.as_global_scale) {
    const std::vector<float> scales(args.count, GlobalScaleOf(args.recipe, args.input.dtype, 0));
    return stream_.CopyIn(BytesOf(args.maxima), reinterpret_cast<const uint8_t*>(scales.data()),
                          bytes);
  }
  BS_RETURN_IF_ERROR(stream_.Zero(BytesOf(args.maxima), bytes));
  if (IsEmpty(args.input)) return absl::OkStatus();
  BS_ASSIGN_OR_RETURN(args.non_finite, NonFiniteFlag());
  return Launch(args);
}

absl::Status Runner::Amax(const Recipe& recipe, const MatrixView& input, Direction direction,
                          AmaxScope scope, float* maxima) {
  return RunAmax({recipe, input, direction, scope, false, maxima});
}

absl::Status Runner::FindGlobalScales(const MatrixView& input, const QuantizedView& output) {
  const Recipe& recipe = output.recipe;
  const AmaxScope scope = GlobalScopeOf(recipe);
  const bool same_both_ways = SharesGlobalScale(recipe);
  for (const Direction direction : kDirections) {
    if (!Has(recipe, direction)) continue;
    uint8_t* const scales = output.parts[PartOf(direction, Part::kGlobalScale)];
    if (same_both_ways && direction != FirstDirection(recipe)) {
      return stream_.Copy(scales, output.parts[Part::kGlobalScale], sizeof(float));
    }
    BS_RETURN_IF_ERROR(RunAmax({recipe, input, same_both_ways ? Direction::kRowwise : direction,
                                scope, true, reinterpret_cast<float*>(scales)}));
  }
  return absl::OkStatus();
}

absl::Status Runner::Quantize(const MatrixView& input, const QuantizedView& output,
                              const QuantizeOptions& options) {
  if (output.recipe.global_scale != GlobalScale::kNone && !options.global_scales_given) {
    BS_RETURN_IF_ERROR(FindGlobalScales(input, output));
  }
  if (IsEmpty(input)) return absl::OkStatus();
  const PerPart<PartStorage> storage = StorageOf(output.recipe, output.shape);
  for (const Part part : kParts) {
    if (storage[part].padding_bytes == 0) continue;
    BS_RETURN_IF_ERROR(stream_.Zero(output.parts[part], storage[part].bytes));
  }
  QuantizeArgs args = MakeQuantizeArgs(input, output, options);
  BS_ASSIGN_OR_RETURN(args.non_finite, NonFiniteFlag());
  return Launch(args);
}

absl::Status Runner::Dequantize(const QuantizedView& input, Direction direction,
                                const MatrixView& output) {
  if (IsEmpty(output)) return absl::OkStatus();
  return Launch(DequantizeArgs{input.recipe, PlaneOf(input, direction), output});
}

absl::Status Runner::Measure(const MatrixView& input, const QuantizedView& quantized,
                             Direction direction, ErrorStats* stats) {
  BS_RETURN_IF_ERROR(stream_.Zero(BytesOf(stats), sizeof *stats));
  if (IsEmpty(input)) return absl::OkStatus();
  return Launch(MeasureArgs{quantized.recipe, input, PlaneOf(quantized, direction), stats});
}

absl::Status Runner::Merge(const QuantizedView& piece, int64_t first_row,
                           const QuantizedView& whole) {
  const Extent extent = ExtentOf(piece.shape);
  if (extent.rows == 0 || extent.columns == 0) return absl::OkStatus();
  for (const Direction direction : kDirections) {
    if (!Has(whole.recipe, direction)) continue;
    const Extent origin = Along(direction, {first_row, 0});
    BS_RETURN_IF_ERROR(Launch(MergeArgs{whole.recipe, PlaneOf(piece, direction),
                                        PlaneOf(whole, direction), origin.rows, origin.columns}));
  }
  return absl::OkStatus();
}

absl::Status Runner::Gemm(const QuantizedView& a, const QuantizedView& b,
                          const MatrixView& output) {
  if (IsEmpty(output)) return absl::OkStatus();
  if (ExtentOf(a.shape).columns != 0) {
    return Launch(GemmArgs{{a.recipe, PlaneOf(a, Direction::kRowwise)},
                           {b.recipe, PlaneOf(b, Direction::kRowwise)},
                           output});
  }
  // A sum over no terms.
  return stream_.Zero(output.data, output.rows * output.columns * SizeOf(output.dtype));
}

}  // namespace blockscale
