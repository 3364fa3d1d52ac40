// Products with matrices that rnnfuse/layer/quantised.py has packed, once and for any division.
//
// A matrix starts with a float for each level of its depth, padded to whole cache lines. These are
// its column scales, by which the left operand is multiplied first, or zeros if it has none.
//
// Strips follow, as in matrix.h, and each of the matrix's blocks starts a strip. A strip has a
// header, then quads of int8 or values of float16. The float16 header is empty, and only keeps
// strips of a round size out of each other's cache sets.
#pragma once

#include "cpu/integer_product.h"
#include "cpu/schedule.h"

namespace rnnfuse {
inline namespace RNNFUSE_ISA {

// One thread's products. A left operand that serves several is rounded once.
class QuantisedProduct {
 public:
  // The width of the rows that `scratch` needs.
  static Index scratch_width(Index depth) { return kHeader + quads_in(depth + kLanes<float>); }

  QuantisedProduct() = default;
  QuantisedProduct(bool fused_dot, Rows<int32_t> scratch, Rows<float> scaled)
      : fused_dot_(fused_dot), quantised_(scratch), scaled_(scaled) {}

  // Prepares a * matrix. The rows of `a` have room for whole vectors. `same_left` says that `a` was
  // the previous product's too.
  void set_operands(Rows<const float> a, Index rows, Index depth, const void* matrix,
                    Matrices matrices, bool same_left) {
    const auto* column_scales = static_cast<const float*>(matrix);
    const bool has_scales = column_scales[0] != 0;
    strips_ = column_scales + divide_up(depth, kFloatsInLine) * kFloatsInLine;
    if (same_left && !has_scales && a_.data != scaled_.data) return;

    matrices_ = matrices, a_ = a, rows_ = rows, depth_ = depth;
    if (has_scales) scale_left(column_scales);
    if (matrices_ != Matrices::kInt8) return;
    (fused_dot_ ? quantise_rows<FusedDot> : quantise_rows<PlainDot>)(quantised_, a_, rows, depth);
  }

  // c = a * these strips of the matrix.
  void run(Rows<float> c, Range strips, PrefetchQueue& queue, bool from_the_end) const {
    if (matrices_ == Matrices::kFloat16) {
      return multiply<float, Floating<float, Float16>>(
          c, a_, below_header<Float16>(strips.first, depth_), {rows_, strips.size, depth_}, queue,
          false, from_the_end);
    }
    const Index quads = quads_in(depth_);
    (fused_dot_ ? multiply<float, Int8<FusedDot>>
                : multiply<float, Int8<PlainDot>>)(c,
                                                   Rows<const int32_t>(quantised_.from(0, kHeader)),
                                                   below_header<int32_t>(strips.first, quads),
                                                   {rows_, strips.size, quads}, queue, false,
                                                   from_the_end);
  }

 private:
  static constexpr Index kFloatsInLine = kCacheLine / sizeof(float);

  void scale_left(const float* column_scales) {
    for (Index r = 0; r < rows_; ++r) {
      for (Index k = 0; k < depth_; k += kLanes<float>) {
        store(scaled_[r] + k, load_first(a_[r] + k, depth_ - k) * load(column_scales + k));
      }
    }
    a_ = scaled_;
  }

  template <class B>
  Strips<B> below_header(Index strip, Index depth) const {
    const Rows<B> whole{static_cast<B*>(const_cast<void*>(strips_)),
                        (kHeader + depth) * kLanes<float>};
    return Strips<B>{whole}.from(strip, kHeader);
  }

  Matrices matrices_;
  bool fused_dot_;
  Rows<int32_t> quantised_;
  Rows<float> scaled_;
  Rows<const float> a_;
  const void* strips_;
  Index rows_, depth_;
};

}  // namespace RNNFUSE_ISA
}  // namespace rnnfuse
