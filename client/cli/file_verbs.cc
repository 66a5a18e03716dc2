// The verbs that read files and write one. Each checks all that it can before it starts a server.
#include <fnmatch.h>

#include <set>

#include "absl/strings/numbers.h"
#include "client/checkpoint/tensor_file.h"
#include "client/cli/report.h"

namespace blockscale::cli {
namespace {

// How one output tensor is made.
struct Step {
  std::string name;
  TensorSpec output;
  DType source_dtype;
  int64_t input_bytes;
  std::function<absl::Status(const Client&, const TensorBuffers&, ErrorStats*)> run;
  std::string subject = "tensor " + Quoted(name);  // For errors.
};

// Writes the steps' tensors, and with them the other tensors and the metadata of `rest`.
absl::Status Produce(const char* verb_done, const Flags& flags, const std::vector<Step>& steps,
                     const TensorFile& rest) {
  TensorFileWriter writer(rest.metadata);
  for (const Step& step : steps)
    BS_RETURN_IF_ERROR(writer.Add(step.name, step.output, step.source_dtype));
  BS_RETURN_IF_ERROR(writer.CopyRest(rest));
  BS_RETURN_IF_ERROR(OutputFile::CheckPath(flags.output, flags.force));
  BS_ASSIGN_OR_RETURN(const auto session, Session::Open(flags));
  Report report;
  BS_RETURN_IF_ERROR(writer.Open(flags.output, flags.force));
  for (const Step& step : steps) session->progress().Expect(step.input_bytes);
  for (const Step& step : steps) {
    session->progress().Begin(step.name, step.input_bytes);
    ErrorStats stats;
    BS_RETURN_IF_ERROR(Within(step.subject, step.run(session->client(), writer.BuffersOf(step.name),
                                                     flags.stats ? &stats : nullptr)));
    report.Add(step.name, step.input_bytes, step.output.TotalBytes(),
               flags.stats ? std::optional(stats) : std::nullopt);
  }
  BS_RETURN_IF_ERROR(writer.Commit());
  session->progress().Clear();
  report.Print(verb_done, flags, session->client().usage());
  return absl::OkStatus();
}

absl::StatusOr<std::map<std::string, TensorRef>> ChooseToQuantize(const Flags& flags,
                                                                  const TensorFile& file) {
  std::map<std::string, TensorRef> chosen;
  const auto choose = [&](const auto& wanted) {
    bool any = false;
    for (const auto& [name, tensor] : file.others) {
      const std::optional<DType> dtype = DTypeOf(tensor);
      if (!dtype || !wanted(name, tensor)) continue;
      chosen.emplace(name, TensorRef::Plain(*dtype, tensor.shape, tensor.bytes));
      any = true;
    }
    return any;
  };
  for (const std::string& glob : flags.tensors) {
    const bool exact = file.others.contains(glob);
    if (choose([&](const std::string& name, const StoredTensor&) {
          return exact ? name == glob : fnmatch(glob.c_str(), name.c_str(), 0) == 0;
        }))
      continue;
    return Invalid("--tensors ", Quoted(glob),
                   " matches no unquantized bf16, fp16 or fp32 tensor in ",
                   Quoted(flags.inputs[0]));
  }
  if (!flags.tensors.empty() || choose([](const std::string&, const StoredTensor& tensor) {
        return tensor.shape.size() >= 2;
      }))
    return chosen;
  return Invalid(Quoted(flags.inputs[0]),
                 " has no unquantized bf16, fp16 or fp32 tensor of rank 2 or more; --tensors can "
                 "name one of lower rank");
}

// The maxima that --amax stands for.
absl::StatusOr<Maxima> GivenMaxima(const Flags& flags, const Recipe& recipe) {
  if (!flags.amax) return Maxima{};
  if (!SharesGlobalScale(recipe))
    return Invalid("--amax is for nvfp4 with global-scale tensor and without rht");
  float amax = 0;
  if (!absl::SimpleAtof(*flags.amax, &amax))
    return Invalid("--amax: ", Quoted(*flags.amax), " is not a number");
  Maxima maxima{.global = {std::vector{amax}}};
  BS_RETURN_IF_ERROR(CheckMaxima(maxima, recipe, {1, 1}));
  return maxima;
}

absl::StatusOr<TensorFile> ReadQuantized(const std::string& path) {
  BS_ASSIGN_OR_RETURN(TensorFile file, TensorFile::Read(path));
  if (file.quantized.empty())
    return Invalid(Quoted(path), " has no tensor that `blockscale quantize` wrote");
  return file;
}

absl::StatusOr<std::string> ChooseOperand(const char* flag, const std::optional<std::string>& name,
                                          const std::string& path, const TensorFile& file) {
  if (!name && file.quantized.size() == 1) return file.quantized.begin()->first;
  if (name && file.quantized.contains(*name)) return *name;
  if (name)
    return Invalid(flag, ": ", Quoted(path), " has no quantized tensor called ", Quoted(*name));
  return Invalid(Quoted(path), " has ", file.quantized.size(),
                 " quantized tensors; choose one, as in ", flag, " ",
                 Quoted(file.quantized.begin()->first));
}

absl::StatusOr<Step> JoinStep(const Flags& flags, const std::vector<TensorFile>& files,
                              const std::string& name, std::optional<ScaleLayout> layout) {
  std::vector<TensorRef> tensors;
  std::vector<JoinPiece> pieces;
  int64_t bytes = 0;
  for (const TensorFile& file : files) {
    if (!file.quantized.contains(name))
      return Invalid("it is not quantized in ", Quoted(flags.inputs[pieces.size()]));
    tensors.push_back(file.quantized.at(name).tensor);
    pieces.push_back({tensors.back().spec});
    bytes += tensors.back().spec.TotalBytes();
  }
  BS_ASSIGN_OR_RETURN(const JoinPlan plan, PlanJoin(pieces, layout, std::nullopt));
  return Step{name, plan.output, files[0].quantized.at(name).source_dtype, bytes,
              [tensors, plan](const Client& client, const TensorBuffers& output, ErrorStats*) {
                if (tensors.size() > 1) return client.Join(tensors, plan, output);
                return client.Relayout(tensors[0], plan.output.recipe.value().scale_layout, output);
              }};
}

// Only quantized tensors are joined, so the others must be the same in every file.
absl::Status CheckSameOthers(const TensorFile& first, const TensorFile& other) {
  const auto check_within = [](const TensorFile& file, const TensorFile& twin) -> absl::Status {
    for (const auto& [name, tensor] : file.others) {
      const auto found = twin.others.find(name);
      if (found != twin.others.end() && found->second.dtype == tensor.dtype &&
          found->second.shape == tensor.shape &&
          std::ranges::equal(found->second.bytes, tensor.bytes)) {
        continue;
      }
      return Invalid("tensor ", Quoted(name),
                     " is not quantized, and is not the same in every input");
    }
    return absl::OkStatus();
  };
  BS_RETURN_IF_ERROR(check_within(first, other));
  return check_within(other, first);
}

}  // namespace

absl::Status Quantize(const Flags& flags) {
  BS_ASSIGN_OR_RETURN(const Recipe recipe, RecipeOf(flags));
  BS_ASSIGN_OR_RETURN(const Maxima maxima, GivenMaxima(flags, recipe));
  BS_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Read(flags.inputs[0]));
  BS_ASSIGN_OR_RETURN(const auto chosen, ChooseToQuantize(flags, file));
  std::vector<Step> steps;
  steps.reserve(chosen.size());
  for (const auto& [name, input] : chosen) {
    steps.push_back(
        {name, TensorSpec::Quantized(recipe, input.spec.shape), input.spec.dtype,
         input.spec.TotalBytes(),
         [&, &input = input](const Client& client, const TensorBuffers& output, ErrorStats* stats) {
           return client.Quantize(input, recipe, output, {maxima, stats});
         }});
  }
  return Produce("quantized", flags, steps, file);
}

absl::Status Dequantize(const Flags& flags) {
  BS_ASSIGN_OR_RETURN(const auto asked_dtype, ParseFlag<DType>("--dtype", flags.dtype));
  BS_ASSIGN_OR_RETURN(const auto direction, ParseFlag<Direction>("--direction", flags.direction));
  BS_ASSIGN_OR_RETURN(const TensorFile file, ReadQuantized(flags.inputs[0]));
  std::vector<Step> steps;
  for (const auto& [name, entry] : file.quantized) {
    const TensorRef& input = entry.tensor;
    const DType dtype = asked_dtype.value_or(entry.source_dtype);
    steps.push_back({name, TensorSpec::Plain(dtype, input.spec.shape), dtype,
                     input.spec.TotalBytes(),
                     [&, dtype](const Client& client, const TensorBuffers& output, ErrorStats*) {
                       return client.Dequantize(input, dtype, output[Part::kData], direction);
                     }});
  }
  return Produce("dequantized", flags, steps, file);
}

absl::Status Gemm(const Flags& flags) {
  BS_ASSIGN_OR_RETURN(const auto asked_dtype, ParseFlag<DType>("--dtype", flags.dtype));
  const DType dtype = asked_dtype.value_or(DType::kBf16);
  BS_ASSIGN_OR_RETURN(const TensorFile a_file, ReadQuantized(flags.inputs[0]));
  BS_ASSIGN_OR_RETURN(const TensorFile b_file, ReadQuantized(flags.inputs[1]));
  BS_ASSIGN_OR_RETURN(const std::string a_name,
                      ChooseOperand("--a", flags.a, flags.inputs[0], a_file));
  BS_ASSIGN_OR_RETURN(const std::string b_name,
                      ChooseOperand("--b", flags.b, flags.inputs[1], b_file));
  const TensorRef& a = a_file.quantized.at(a_name).tensor;
  const TensorRef& b = b_file.quantized.at(b_name).tensor;
  const std::string subject = absl::StrCat("tensors ", Quoted(a_name), " and ", Quoted(b_name));
  BS_ASSIGN_OR_RETURN(const Shape shape, Within(subject, GemmShapeOf(a.spec, b.spec)));
  const auto multiply = [&](const Client& client, const TensorBuffers& output, ErrorStats*) {
    return client.Gemm(a, b, dtype, output[Part::kData]);
  };
  return Produce("wrote", flags,
                 {{"output", TensorSpec::Plain(dtype, shape), dtype,
                   a.spec.TotalBytes() + b.spec.TotalBytes(), multiply, subject}},
                 {});
}

absl::Status Join(const Flags& flags) {
  BS_ASSIGN_OR_RETURN(const auto layout,
                      ParseFlag<ScaleLayout>("--scale-layout", flags.scale_layout));
  std::vector<TensorFile> files;
  std::set<std::string> names;
  for (const std::string& path : flags.inputs) {
    BS_ASSIGN_OR_RETURN(files.emplace_back(), ReadQuantized(path));
    if (files.size() > 1) BS_RETURN_IF_ERROR(CheckSameOthers(files.front(), files.back()));
    for (const auto& [name, entry] : files.back().quantized) names.insert(name);
  }
  std::vector<Step> steps;
  for (const std::string& name : names) {
    BS_ASSIGN_OR_RETURN(Step step,
                        Within("tensor " + Quoted(name), JoinStep(flags, files, name, layout)));
    steps.push_back(std::move(step));
  }
  return Produce(files.size() > 1 ? "joined" : "rearranged", flags, steps, files.front());
}

}  // namespace blockscale::cli
