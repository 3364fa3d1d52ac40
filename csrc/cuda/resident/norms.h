// Sums over a whole row, for LayerNorm. Each warp reduces its tile and broadcasts two floats, then
// every warp adds up all tiles in the same order, so the whole group gets the same bits.
#pragma once

#include "cuda/resident/tiling.h"

namespace rnnfuse::resident {

template <class T>
class Norms {
  static constexpr int kRealTiles = ceil_div(T::kHidden, kTileUnits);
  static constexpr int kTileBytes = T::kRows * sizeof(Pair);

 public:
  static constexpr int kBytes = T::kBlocks * T::kTiles * kTileBytes;  // of a mailbox, for a norm

  RNNFUSE_INLINE explicit Norms(const Seat<T>& seat) : seat_(seat) {}

  RNNFUSE_INLINE int place(int tile, int quad) const {
    return tile * kTileBytes + (quad * kQuadRows + seat_.t()) * sizeof(Pair);
  }

  // The tile's mean, and its sum of squared deviations. Deviations are taken from one of the
  // values, so that a large mean cancels nothing.
  RNNFUSE_INLINE Pair tile_moments(const Pair* values, int count) const {
    float pivot = ptx::shuffle(values[0].x, seat_.t());
    Pair sums;
    RNNFUSE_UNROLL
    for (int j = 0; j < count; ++j) {
      Pair deviation = seat_.masked(values[j] - pivot);
      sums += both_totals(deviation, deviation * deviation);
    }
    sums = over_lanes(sums);
    float shift = sums.x * rnnfuse::reciprocal(float(count * units_in(seat_.group_tile())));
    return {pivot + shift, sums.y - shift * sums.x};
  }

  RNNFUSE_INLINE Moments<Pair> row_moments(const char* tiles, int quad, int count) const {
    float pivot = at<Pair>(tiles + place(0, quad)).x;
    Pair means = row_means(tiles, quad, count, [&](Pair moments, int tile) {
      float size = count * units_in(tile), deviation = moments.x - pivot;
      return Pair(size * deviation, moments.y + size * deviation * deviation);
    });
    float variance = means.y - means.x * means.x;
    return {pivot + means.x, inverse_sqrt(variance + float(kNormEpsilon))};
  }

  RNNFUSE_INLINE Pair tile_pool(Pooled<Pair> own) const {
    return over_lanes(both_totals(seat_.masked(own.grad), seat_.masked(own.weighted)));
  }

  RNNFUSE_INLINE Pooled<Pair> row_pool(const char* tiles, int quad, int count) const {
    Pair means = row_means(tiles, quad, count, [](Pair sums, int) { return sums; });
    return {means.x, means.y};
  }

  RNNFUSE_INLINE Pair tile_total(Pair value, Norm::Reduction reduction) const {
    const float none = nothing(reduction);
    return total_over_lanes(
        combined(seat_.real() ? value.x : none, seat_.whole() ? value.y : none, reduction),
        reduction);
  }

  RNNFUSE_INLINE Pair row_total(const char* tiles, int quad, Norm::Reduction reduction) const {
    float total = nothing(reduction);
    each_tile([&](int tile) {
      total = combined(total, at<Pair>(tiles + place(tile, quad)).x, reduction);
    });
    return kReaders == 1 ? total : total_over_lanes(total, reduction);
  }

 private:
  // Reading up to eight tiles in every lane is quicker than three rounds of shuffles.
  static constexpr int kReaders = kRealTiles <= 8 ? 1 : 8;

  static RNNFUSE_INLINE float nothing(Norm::Reduction reduction) {
    return reduction == Norm::kMax ? lowest() : 0;
  }
  static RNNFUSE_INLINE float combined(float a, float b, Norm::Reduction reduction) {
    return reduction == Norm::kMax ? greater(a, b) : a + b;
  }
  static RNNFUSE_INLINE float total_over_lanes(float total, Norm::Reduction reduction) {
    RNNFUSE_UNROLL
    for (int mask = kQuadRows; mask < kLanes; mask *= 2) {
      total = combined(total, ptx::shuffle_xor(total, mask), reduction);
    }
    return total;
  }

  // At least 1. Tiles of nothing but padding are sent, but never read.
  static RNNFUSE_INLINE int units_in(int tile) {
    return T::kPadded ? clamp(T::kHidden - tile * kTileUnits, 1, kTileUnits) : kTileUnits;
  }

  static RNNFUSE_INLINE Pair both_totals(Pair a, Pair b) { return {a.x + a.y, b.x + b.y}; }

  // Over the eight lanes of a row.
  static RNNFUSE_INLINE Pair over_lanes(Pair sums) {
    RNNFUSE_UNROLL
    for (int mask = kQuadRows; mask < kLanes; mask *= 2) sums += shuffle_xor(sums, mask);
    return sums;
  }

  // Those that this lane reads.
  template <class Visit>
  RNNFUSE_INLINE void each_tile(Visit visit) const {
    RNNFUSE_UNROLL
    for (int first = 0; first < kRealTiles; first += kReaders) {
      int tile = first + seat_.g() % kReaders;
      if (first + kReaders <= kRealTiles || tile < kRealTiles) visit(tile);
    }
  }

  template <class Term>
  RNNFUSE_INLINE Pair row_means(const char* tiles, int quad, int count, Term term) const {
    Pair sums;
    each_tile([&](int tile) { sums += term(at<Pair>(tiles + place(tile, quad)), tile); });
    return (kReaders == 1 ? sums : over_lanes(sums)) * (1.0f / (count * T::kHidden));
  }

  const Seat<T> seat_;
};

}  // namespace rnnfuse::resident
