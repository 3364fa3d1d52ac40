// Who owns what.
//
// A *group* of kBlocks blocks runs kRows sequences of one direction. The hidden width is padded to
// *tiles* of 16 units, kTiles in each block. Each tile has kSplit warps, and each of those is
// responsible for one *share* of the group's blocks:
//
//   forward    it multiplies that share's operands into its own tile's results
//   backward   it multiplies its own block's adjoints into that share's operand gradients
//
// Rows come in *quads* of four, dealt out among a tile's warps. Lane 4g + t carries units 2g and
// 2g + 1 of row t of its quads, which is where `mma` leaves them. A warp with no quad only
// multiplies.
//
// `rnnfuse/backends/cuda/resident/` chooses the numbers and writes them into a `Config`.
#pragma once

#include "cells/layout.h"
#include "cuda/arguments.h"
#include "cuda/resident/pair.h"
#include "cuda/static_for.h"

#ifdef __CUDACC__
#define RNNFUSE_PRAGMA(text) _Pragma(#text)
#define RNNFUSE_UNROLL_BY(count) RNNFUSE_PRAGMA(unroll count)
#else
#define RNNFUSE_UNROLL_BY(count)
#endif

namespace rnnfuse::resident {

constexpr int kLanes = 32;
constexpr int kTileUnits = 16;
constexpr int kQuadRows = 4;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int clamp(int x, int low, int high) { return x < low ? low : x > high ? high : x; }

// A run of a cell's maps, or of its norms.
struct Run {
  int first = 0, count = 0;
};

template <class Entry>
constexpr Run find_run(const Entry* entries, int size, int Entry::* field, int value) {
  Run run;
  for (int i = 0; i < size; ++i) {
    if (entries[i].*field == value && run.count++ == 0) run.first = i;
  }
  return run;
}

template <class Config>
struct Tiling : Config {
  using Storage = typename Config::Storage;
  using Args = Arguments<typename Config::Cell, Storage>;
  static constexpr bool kEven = Config::kHidden % 2 == 0 && Config::kOutput % 2 == 0;
  using Element = Stored<Storage, kEven>;

  static constexpr int kShare = Config::kBlocks / Config::kSplit;
  static constexpr int kBlockUnits = Config::kTiles * kTileUnits;
  static constexpr int kQuads = Config::kRows / kQuadRows;
  static constexpr int kOwned = ceil_div(kQuads, Config::kSplit);  // quads of a warp that has any
  static constexpr bool kPadded = Config::kBlocks * kBlockUnits != Config::kHidden;

  static_assert(Config::kThreads == Config::kTiles * Config::kSplit * kLanes);
  static_assert(Config::kBlocks % Config::kSplit == 0);
  static_assert(Config::kBlocks * kBlockUnits >= Config::kHidden);
  static_assert(kQuads <= Config::kSplit || kQuads % Config::kSplit == 0);
  static_assert(Config::kRows >= kQuadRows && kLanes % Config::kRows == 0);

  static constexpr Layout layout() { return Config::Cell::layout(); }
  static constexpr int width(int state) { return state == 0 ? Config::kOutput : Config::kHidden; }
  static constexpr Run maps_after(int stage) {
    return find_run(layout().map, layout().maps, &Map::stage, stage);
  }
  static constexpr Run maps_reading(int operand) {
    return find_run(layout().map, layout().maps, &Map::operand, operand);
  }
  static constexpr Run norms_after(int stage) {
    return find_run(layout().norm, layout().norms, &Norm::stage, stage);
  }
  static constexpr int stage_feeding(int operand) {
    return layout().map[maps_reading(operand).first].stage;
  }
  // The stage that feeds the products that this pass meets first.
  static constexpr int first_product() {
    return layout().map[Config::kBackward ? layout().maps - 1 : 0].stage;
  }
  // How many operands below `end` this stage feeds.
  static constexpr int operands_after(int stage, int end = layout().operands) {
    int count = 0;
    for (int operand = 0; operand < end; ++operand) count += stage_feeding(operand) == stage;
    return count;
  }
};

// Calls `body(Constant<operand>, rank)` for each operand that a stage feeds.
template <class T, int kStage, class Body>
RNNFUSE_INLINE void each_operand(Body body) {
  static_for<T::layout().operands>([&](auto operand) {
    constexpr int kOperand = decltype(operand)::value, kRank = T::operands_after(kStage, kOperand);
    if constexpr (T::stage_feeding(kOperand) == kStage) body(operand, kRank);
  });
}

// Where this thread is in its group.
template <class T>
struct Seat {
  int lane, warp, block;

  RNNFUSE_INLINE Seat()
      : lane(ptx::pin(ptx::thread_index() % kLanes)),
        // Through a shuffle, the compiler knows that branches on it do not diverge.
        warp(ptx::shuffle(static_cast<unsigned>(ptx::thread_index()) / kLanes, 0)),
        block(static_cast<unsigned>(ptx::block_index()) % T::kBlocks) {}

  RNNFUSE_INLINE int g() const { return lane >> 2; }
  RNNFUSE_INLINE int t() const { return lane & 3; }
  // Tiles vary fastest, so the warps that own rows sit on different schedulers.
  RNNFUSE_INLINE int tile() const {
    return T::kSplit == 1 ? warp : static_cast<unsigned>(warp) % T::kTiles;
  }
  RNNFUSE_INLINE int share() const {
    return T::kSplit == 1 ? 0 : static_cast<unsigned>(warp) / T::kTiles;
  }
  RNNFUSE_INLINE bool owner() const { return T::kSplit <= T::kQuads || share() < T::kQuads; }
  RNNFUSE_INLINE int quad(int owned) const { return share() + owned * T::kSplit; }
  RNNFUSE_INLINE int group_tile() const { return block * T::kTiles + tile(); }
  RNNFUSE_INLINE int unit() const { return group_tile() * kTileUnits + 2 * g(); }

  RNNFUSE_INLINE bool real() const { return !T::kPadded || unit() < T::kHidden; }
  RNNFUSE_INLINE bool whole() const { return !T::kPadded || unit() + 1 < T::kHidden; }
  // Zero for padding, which a zero weight would not be enough to silence if it held NaN.
  RNNFUSE_INLINE Pair masked(Pair v) const { return {real() ? v.x : 0, whole() ? v.y : 0}; }
};

}  // namespace rnnfuse::resident
