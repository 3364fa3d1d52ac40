// The resident weights, and their product with a *strip* of values in shared memory.
//
// Weights are the A operand of `mma` and batch rows are its 8 columns. One *step* of a product
// consumes 32 bytes of each row: 16 units in 16 bits, or 8 in float32. The order of a sum is free,
// so lane 4g + t takes bytes [8t, 8t + 8) of a step, both of the strip and of weight rows 2g and
// 2g + 1. A strip is then just B fragments in lane order, each read with one conflict-free load.
//
// A fragment holds two *segments* of 4 rows, in its even and its odd columns: two quads of one
// step, or two steps of the only quad.
#pragma once

#include "cuda/resident/tiling.h"

namespace rnnfuse::resident {

constexpr int kStepBytes = 32;
constexpr int kFragmentBytes = 8 * kStepBytes;

constexpr int segment_offset(int segment, int row) {
  return (segment >> 1) * kFragmentBytes + (2 * row + (segment & 1)) * kStepBytes;
}

template <class T>
class TileMatmul {
  using Storage = typename T::Storage;
  static constexpr int kStepUnits = kStepBytes / sizeof(Storage);
  static constexpr int kBlockSteps = T::kBlockUnits / kStepUnits;
  static constexpr int kMapFragments = T::kShare * kBlockSteps;
  static constexpr int kFragments = T::layout().maps * kMapFragments;
  static constexpr int kHeld = T::kRegisterFragments;
  // Forward sums over a share of the group. Backward sums over one block.
  static constexpr int kSteps = T::kBackward ? kBlockSteps : kMapFragments;

 public:
  static constexpr int kStripBytes = ceil_div(kSteps * T::kQuads, 2) * kFragmentBytes;

  // A warp's weights are numbered by map, then by block of its share, then by step.
  RNNFUSE_INLINE TileMatmul(const Seat<T>& seat, const Storage* const* matrices) : seat_(seat) {
    constexpr unsigned kStripTiles = kSteps * kStepUnits / kTileUnits;
    unsigned tile = T::kBackward ? seat.tile() : seat.group_tile();
    unsigned byte = (tile % kStripTiles * kTileUnits + 2 * seat.g()) * sizeof(Storage);
    int segment = byte / kStepBytes * T::kQuads + seat.quad(0);
    place_ = ptx::pin<int>(tile / kStripTiles * kStripBytes + segment_offset(segment, seat.t()) +
                           byte % kStepBytes);
    int own_strip = T::kBackward ? 0 : seat.share() * kStripBytes;
    reads_at_ = ptx::pin(own_strip + 8 * (T::kTensorCores ? seat.lane : seat.t()));
    if constexpr (kHeld < kFragments) {
      char* shelf = ptx::shared_memory() + T::kShelf + ptx::thread_index() * sizeof(Words<4>);
      shelf_ = ptx::pin(ptx::shared_address(shelf));
    }

    RNNFUSE_UNROLL_BY(4)
    for (int index = kHeld; index < kFragments; ++index) shelved(index) = load(matrices, index);
    RNNFUSE_UNROLL
    for (int index = 0; index < kHeld; ++index) held_[index] = load(matrices, index);
  }

  // Where this thread's first pair goes: forward among the strips of the group's shares,
  // backward in the strip of its block. Its r-th goes `quad_offset(r)` further.
  RNNFUSE_INLINE int place() const { return place_; }
  static constexpr int quad_offset(int r) { return segment_offset(r * T::kSplit, 0); }

  RNNFUSE_INLINE auto encode(Pair value) const {
    return to_operand(pack(seat_.masked(value), Storage{}));
  }

  // Maps from `first_map` on, each times this warp's strip among `strips`.
  template <int kMaps>
  RNNFUSE_INLINE void forward(Pair (*results)[T::kQuads], int first_map, const char* strips) const {
    multiply<kMaps, 1>(results, first_map * kMapFragments, kMapFragments, strips);
  }

  // For blocks of the share from `first_block` on: the sum of each map, transposed, times its
  // strip.
  template <int kMaps, int kBlocks>
  RNNFUSE_INLINE void backward(Pair (*results)[T::kQuads], int first_map, int first_block,
                               const char* strips) const {
    int first = first_map * kMapFragments + first_block * kBlockSteps;
    multiply<kBlocks, kMaps>(results, first, kBlockSteps, strips);
  }

 private:
  template <int kCount>
  static RNNFUSE_INLINE Words<kCount> to_operand(Words<kCount> bits) {
    if constexpr (T::kTensorCores && sizeof(Storage) == 4) {
      RNNFUSE_UNROLL
      for (unsigned& word : bits.word) word = ptx::f32_to_tf32(ptx::bits_float(word));
    }
    return bits;
  }

  struct Matrix {
    const Storage* start;
    int rows, columns;
  };

  static RNNFUSE_INLINE Matrix matrix_of(const Storage* const* matrices, int map) {
    Matrix matrix{matrices[map], T::kHidden, T::kHidden};
    static_for<T::layout().maps>([&](auto m) {
      constexpr Map kMap = T::layout().map[decltype(m)::value];
      if (kMap.narrow_result && map == m.value) matrix.rows = T::kOutput;
      if (kMap.narrow_operand && map == m.value) matrix.columns = T::kOutput;
    });
    return matrix;
  }

  // Two neighbouring weights, or zeros outside the matrix.
  static RNNFUSE_INLINE auto load_pair(Matrix matrix, int row, int column) {
    constexpr bool kFull = !T::kPadded && T::kOutput == T::kHidden;
    typename T::Element pair;
    if (kFull || (row < matrix.rows && column < matrix.columns)) {
      pair.load(matrix.start + row * matrix.columns + column, column + 1 < matrix.columns);
    }
    if constexpr (T::kEven) {
      return pair.bits;
    } else {
      return pack(pair.value(), Storage{});
    }
  }

  RNNFUSE_INLINE Words<4> load(const Storage* const* matrices, int index) const {
    const Matrix matrix = matrix_of(matrices, index / kMapFragments);
    int peer = seat_.share() * T::kShare + index % kMapFragments / kBlockSteps;
    int unit = (T::kBackward ? peer : seat_.block) * T::kBlockUnits + seat_.tile() * kTileUnits +
               2 * seat_.g();
    int k = (T::kBackward ? seat_.block : peer) * T::kBlockUnits +
            index % kBlockSteps * kStepUnits + seat_.t() * (kStepUnits / 4);
    Words<4> a;  // word `half` of unit `unit + u` is a[2 * half + u]
    RNNFUSE_UNROLL
    for (int i = 0; i < 2; ++i) {
      if constexpr (sizeof(Storage) == 4) {
        auto pair = T::kBackward ? load_pair(matrix, k + i, unit) : load_pair(matrix, unit + i, k);
        a.word[T::kBackward ? 2 * i : i] = pair.word[0];
        a.word[T::kBackward ? 2 * i + 1 : i + 2] = pair.word[1];
      } else if constexpr (T::kBackward) {
        unsigned low = load_pair(matrix, k + 2 * i, unit).word[0];
        unsigned high = load_pair(matrix, k + 2 * i + 1, unit).word[0];
        a.word[2 * i] = (low & 0xffff) | high << 16;
        a.word[2 * i + 1] = low >> 16 | (high & 0xffff0000);
      } else {
        a.word[2 * i] = load_pair(matrix, unit, k + 2 * i).word[0];
        a.word[2 * i + 1] = load_pair(matrix, unit + 1, k + 2 * i).word[0];
      }
    }
    return to_operand(a);
  }

  // What registers cannot hold is in shared memory, private to the thread, so it needs no barrier.
  RNNFUSE_INLINE Words<4>& shelved(int index) const {
    return (&at<Words<4>>(ptx::shared_pointer(shelf_)))[(index - kHeld) * T::kThreads];
  }

  RNNFUSE_INLINE Words<4> fragment(int index) const {
    return index < kHeld ? held_[index < kHeld ? index : 0] : shelved(index);
  }

  // One of a product's kReads reads. Backward repeats them for every few blocks, and unless
  // they are volatile the compiler keeps them all in registers, even if it then has to spill.
  template <int kReads>
  static RNNFUSE_INLINE Words<2> read(const char* address) {
    if constexpr (T::kBackward && T::kShare > 1 && kReads > 8) {
      unsigned long long bits = at<volatile unsigned long long>(address);
      return {{unsigned(bits), unsigned(bits >> 32)}};
    } else {
      return at<Words<2>>(address);
    }
  }

  static RNNFUSE_INLINE void mma(float (&d)[4], Words<4> a, Words<2> b, Float16) {
    ptx::mma_f16(d, a.word, b.word);
  }
  static RNNFUSE_INLINE void mma(float (&d)[4], Words<4> a, Words<2> b, BFloat16) {
    ptx::mma_bf16(d, a.word, b.word);
  }
  static RNNFUSE_INLINE void mma(float (&d)[4], Words<4> a, Words<2> b, float) {
    ptx::mma_tf32(d, a.word, b.word);
  }

  // results[r] = sum over strips s and steps k of
  //              fragment(first + r * stride + s * kMapFragments + k) * step k of strip s
  template <int kResults, int kStrips>
  RNNFUSE_INLINE void multiply(Pair (*results)[T::kQuads], int first, int stride,
                               const char* strips) const {
    if constexpr (T::kTensorCores) {
      on_tensor_cores<kResults, kStrips>(results, first, stride, strips + reads_at_);
    } else {
      on_fma_units<kResults, kStrips>(results, first, stride, strips + reads_at_);
    }
  }

  template <int kResults, int kStrips>
  RNNFUSE_INLINE void on_tensor_cores(Pair (*results)[T::kQuads], int first, int stride,
                                      const char* strips) const {
    // With one quad, a step's product is in the even or the odd columns, and the others hold
    // nonsense. So even and odd steps take separate chains of accumulators.
    constexpr bool kOneQuad = T::kQuads == 1;
    constexpr int kColumns = ceil_div(T::kQuads, 2);
    constexpr int kParities = kOneQuad && kSteps > 1 ? 2 : 1;
    constexpr int kRounds = ceil_div(kSteps, kParities);
    // Four independent accumulators hide the latency of `mma`.
    constexpr int kChains =
        kParities * clamp(4 / (kResults * kColumns * kParities), 1, kStrips * kRounds);

    float sums[kChains][kResults][kColumns][4] = {};
    Words<2> b;
    RNNFUSE_UNROLL
    for (int term = 0; term < kStrips * kSteps; ++term) {
      int strip = term / kSteps, step = term % kSteps;
      int chain = (strip * kRounds * kParities + step) % kChains;
      RNNFUSE_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        int offset = strip * kStripBytes + (step * T::kQuads / 2 + column) * kFragmentBytes;
        if (step % kParities == 0) b = read<kStrips * kRounds * kColumns>(strips + offset);
        RNNFUSE_UNROLL
        for (int r = 0; r < kResults; ++r) {
          Words<4> a = fragment(first + r * stride + strip * kMapFragments + step);
          mma(sums[chain][r][column], a, b, Storage{});
        }
      }
    }

    RNNFUSE_UNROLL
    for (int i = 0; i < kResults * T::kQuads * kChains; ++i) {
      int chain = i % kChains, quad = i / kChains % T::kQuads, r = i / kChains / T::kQuads;
      int odd = kOneQuad ? chain % kParities : quad % 2;
      Pair sum(sums[chain][r][quad / 2][odd], sums[chain][r][quad / 2][2 + odd]);
      results[r][quad] = chain == 0 ? sum : results[r][quad] + sum;
    }
  }

  // Strict float32, from the same layout: each lane sums its quarter of every step for all four
  // rows of a quad, then four lanes add up their sums so that lane t is left with row t.
  template <int kResults, int kStrips>
  RNNFUSE_INLINE void on_fma_units(Pair (*results)[T::kQuads], int first, int stride,
                                   const char* strips) const {
    Pair sums[kResults][T::kRows];
    RNNFUSE_UNROLL
    for (int term = 0; term < kStrips * kSteps; ++term) {
      int strip = term / kSteps, step = term % kSteps;
      RNNFUSE_UNROLL
      for (int row = 0; row < T::kRows; ++row) {
        int offset = segment_offset(step * T::kQuads + row / kQuadRows, row % kQuadRows);
        Pair b = unpack(read<kStrips * kSteps * T::kRows>(strips + strip * kStripBytes + offset));
        RNNFUSE_UNROLL
        for (int r = 0; r < kResults; ++r) {
          Words<4> a = fragment(first + r * stride + strip * kMapFragments + step);
          sums[r][row] += unpack({{a.word[0], a.word[1]}}) * b.x;
          sums[r][row] += unpack({{a.word[2], a.word[3]}}) * b.y;
        }
      }
    }

    auto merge = [&](Pair low, Pair high, int bit) {
      bool keeps_high = seat_.t() & bit;
      return select(keeps_high, high, low) + shuffle_xor(select(keeps_high, low, high), bit);
    };
    RNNFUSE_UNROLL
    for (int i = 0; i < kResults * T::kQuads; ++i) {
      const Pair* rows = sums[i / T::kQuads] + i % T::kQuads * kQuadRows;
      Pair even = merge(rows[0], rows[2], 2), odd = merge(rows[1], rows[3], 2);
      results[i / T::kQuads][i % T::kQuads] = merge(even, odd, 1);
    }
  }

  const Seat<T> seat_;
  int place_, reads_at_;
  unsigned shelf_;
  Words<4> held_[kHeld];
};

}  // namespace rnnfuse::resident
