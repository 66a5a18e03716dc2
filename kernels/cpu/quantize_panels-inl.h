// Quantizes any tile under any recipe. The vector paths leave it the rare options, and the tiles
// that hold NaN, Inf or a degenerate scale.
#if defined(BLOCKSCALE_CPU_QUANTIZE_PANELS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef BLOCKSCALE_CPU_QUANTIZE_PANELS_INL_H_
#undef BLOCKSCALE_CPU_QUANTIZE_PANELS_INL_H_
#else
#define BLOCKSCALE_CPU_QUANTIZE_PANELS_INL_H_
#endif

#include "kernels/cpu/panel-inl.h"
#include "kernels/cpu/scales-inl.h"
#include "kernels/format/four_over_six.h"
#include "kernels/format/rounding.h"

HWY_BEFORE_NAMESPACE();
namespace blockscale::cpu::HWY_NAMESPACE {

class PanelQuantizer {
 public:
  PanelQuantizer(const QuantizeArgs& args, const QuantizeTarget& target)
      : args_(args), recipe_(args.recipe), target_(target), plane_(target.plane) {}

  void Quantize(Panel& panel) {
    if (panel.first_line != context_line_) PrepareContexts(panel);
    FindMaxima(panel);
    if (recipe_.four_over_six == FourOverSix::kOff) {
      const auto context_of = [this](int64_t line) BS_INLINE_LAMBDA { return ContextOf(line); };
      ScaleBlocks(recipe_.scale_rule, context_of, amax_, panel.lines, stored_, factors_);
    } else {
      ChooseFourOrSix(panel);
    }
    StoreAcrossLines(plane_, panel.first_line, panel.first / BlockLength(recipe_.block),
                     panel.lines, stored_);
    ApplyFactors(panel);
    switch (recipe_.rounding) {
      case Rounding::kNearestEven:
        Encode<Rounding::kNearestEven>(panel);
        break;
      case Rounding::kTiesToZero:
        Encode<Rounding::kTiesToZero>(panel);
        break;
      case Rounding::kStochastic:
        Encode<Rounding::kStochastic>(panel);
        break;
    }
    StoreCodes(panel);
  }

 private:
  void PrepareContexts(const Panel& panel) {
    context_line_ = panel.first_line;
    for (int64_t line = 0; line < panel.lines; ++line) {
      if (line == 0 || recipe_.global_scale == GlobalScale::kRow) {
        const float global = GlobalScaleAt(recipe_, plane_, panel.first_line + line);
        context_ = MakeScaleContext(recipe_, args_.input.dtype, global);
      }
      global_[line] = context_.global;
      encode_[line] = context_.encode;
      decode_[line] = context_.decode;
    }
  }

  HWY_INLINE ScaleContext ContextOf(int64_t line) const {
    ScaleContext context = context_;
    context.global = global_[line];
    context.encode = encode_[line];
    context.decode = decode_[line];
    return context;
  }

  void FindMaxima(const Panel& panel) {
    const bool finite = PanelMaxima(panel, recipe_.non_finite, false, amax_);
    if (!finite && recipe_.non_finite == NonFiniteRule::kReject) Raise(*args_.non_finite);
    PoolMaxima(amax_, panel.lines, BlockLines(recipe_.block));
    for (int64_t line = 0; target_.block_amax != nullptr && line < panel.lines; ++line) {
      amax_[line] =
          target_.block_amax[AmaxIndex(recipe_.block, plane_.direction, AmaxScope::kBlock,
                                       args_.input.columns, panel.first_line + line, panel.first)];
    }
  }

  // The error of each line's block under these scales.
  void SumErrors(const Panel& panel, const uint32_t* stored, const float* factors,
                 float (&sums)[kPanelLines]) const {
    std::ranges::fill(sums, 0.0F);
    const FourOverSix metric = recipe_.four_over_six;
    for (int64_t i = 0; i < panel.length; ++i) {
      InLanes(panel.lines, [&](int64_t line) BS_INLINE_LAMBDA {
        sums[line] += CandidateError(metric, ContextOf(line), {stored[line], factors[line]},
                                     panel.values[i][line]);
      });
    }
    const int64_t group = BlockLines(recipe_.block);
    for (int64_t first = 0; group > 1 && first < panel.lines; first += group) {
      for (int64_t half = group / 2; half > 0; half /= 2) {
        for (int64_t i = first; i < first + half; ++i) sums[i] += sums[i + half];
      }
      std::fill_n(sums + first + 1, group - 1, sums[first]);
    }
  }

  void ChooseFourOrSix(const Panel& panel) {
    uint32_t four_stored[kPanelLines];
    float four_factors[kPanelLines];
    InLanes(panel.lines, [&](int64_t line) BS_INLINE_LAMBDA {
      const ScaleCandidates candidates = FourOverSixCandidates(ContextOf(line), amax_[line]);
      stored_[line] = candidates.six.stored;
      factors_[line] = candidates.six.factor;
      four_stored[line] = candidates.four.stored;
      four_factors[line] = candidates.four.factor;
    });
    float six_errors[kPanelLines];
    float four_errors[kPanelLines];
    SumErrors(panel, stored_, factors_, six_errors);
    SumErrors(panel, four_stored, four_factors, four_errors);
    for (int64_t line = 0; line < panel.lines; ++line) {
      const bool four = four_errors[line] < six_errors[line];
      stored_[line] = four ? four_stored[line] : stored_[line];
      factors_[line] = four ? four_factors[line] : factors_[line];
    }
  }

  void ApplyFactors(Panel& panel) const {
    const bool divide = RuleDivides(recipe_.scale_rule);
    const int64_t lines = panel.lines;
    for (int64_t i = 0; i < panel.length; ++i) {
      float* HWY_RESTRICT const values = panel.values[i];
      for (int64_t line = 0; line < lines; ++line) {
        values[line] = ApplyFactor(divide, factors_[line], values[line]);
      }
    }
  }

  template <Rounding kRounding>
  void Encode(const Panel& panel) {
    const ElementSpec spec = context_.element;
    const uint64_t key = StochasticKey(recipe_.stochastic_seed, plane_.direction);
    const MatrixView whole{.row_stride = args_.whole_columns};
    const int64_t line_step = ElementIndex(whole, plane_.direction, 1, 0);
    const int64_t lines = panel.lines;
    for (int64_t i = 0; i < panel.length; ++i) {
      const int64_t position =
          args_.first_position +
          ElementIndex(whole, plane_.direction, panel.first_line, panel.first + i);
      const float* HWY_RESTRICT const values = panel.values[i];
      uint8_t* HWY_RESTRICT const codes = codes_[i];
      InLanes(lines, [&](int64_t line) BS_INLINE_LAMBDA {
        codes[line] =
            EncodeRounded(spec, kRounding, values[line], key, position + line * line_step);
      });
    }
  }

  void StoreCodes(const Panel& panel) {
    const int64_t lines = panel.lines;
    const int64_t pitch = plane_.pitch;
    if (plane_.untransposed) {
      for (int64_t i = 0; i < panel.length; ++i) {
        std::copy_n(codes_[i], lines, plane_.data + (panel.first + i) * pitch + panel.first_line);
      }
      return;
    }
    const int64_t per_byte = CodesPerByte(recipe_.element);
    const int64_t bytes = CeilDiv(panel.length, per_byte);
    if (per_byte == 2) {
      if (panel.length % 2 != 0) std::ranges::fill(codes_[panel.length], 0);
      for (int64_t i = 0; i < bytes; ++i) {
        InLanes(lines, [&](int64_t line) BS_INLINE_LAMBDA {
          codes_[i][line] = codes_[2 * i][line] | (codes_[2 * i + 1][line] << 4);
        });
      }
    }
    uint8_t* const corner = plane_.data + panel.first_line * pitch + panel.first / per_byte;
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t i = 0; i < bytes; ++i) corner[line * pitch + i] = codes_[i][line];
    }
  }

  const QuantizeArgs& args_;
  const Recipe recipe_;
  const QuantizeTarget& target_;
  const Plane& plane_;
  int64_t context_line_ = -1;
  ScaleContext context_{};
  float global_[kPanelLines];
  float encode_[kPanelLines];
  float decode_[kPanelLines];
  float amax_[kPanelLines];
  uint32_t stored_[kPanelLines];
  float factors_[kPanelLines];
  uint8_t codes_[kPanelLength][kPanelLines];
};

inline void QuantizePanels(const QuantizeArgs& args, const QuantizeTarget& target,
                           const Tile& tile) {
  PanelQuantizer quantizer(args, target);
  ForEachPanel(args.recipe, args.input, target.plane.direction, tile,
               [&](Panel& panel) HWY_ATTR { quantizer.Quantize(panel); });
}

}  // namespace blockscale::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
