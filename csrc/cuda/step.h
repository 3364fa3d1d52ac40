// The step tier's kernel: all the elementwise work between two library products.
//
// A *turn* is one step of every sequence that has any left, and a *position* counts the stages in
// the order of the pass. A launch runs from its position to the next product. At the end of a turn
// it goes straight on into the next, so a turn takes as many launches as the cell has phases.
//
// Block (b, y, d) works on sequence b in direction d, and a thread on the same units in every
// launch. Threads share nothing but a norm's sums, for which a block takes its whole row; the
// stream orders everything else.
#pragma once

#include "cuda/step_units.h"

namespace rnnfuse::step {

template <class Pass, class Storage>
class Block {
  using Cell = typename Pass::Cell;
  using View = typename Pass::View;
  static constexpr int kLast = Cell::layout().stages - 1;
  static constexpr int kNorms = Cell::layout().norms;

  static constexpr int stage_at(int position) {
    return Pass::kBackward ? kLast - position : position;
  }

  // The stage that, going forward, feeds the products and norms that follow this position.
  static constexpr int source_stage(int position) { return stage_at(position) - Pass::kBackward; }

  static constexpr bool products_follow(int position) {
    for (int m = 0; m < Cell::layout().maps; ++m) {
      if (Cell::layout().map[m].stage == source_stage(position)) return true;
    }
    return false;
  }

 public:
  RNNFUSE_INLINE explicit Block(const StepArguments<Cell, Storage>& args)
      : args_(args),
        sequence_(ptx::block_index(0)),
        direction_(ptx::block_index(2)),
        length_(args.call.length(sequence_)) {}

  RNNFUSE_INLINE void run() {
    if constexpr (Cell::layout().maps == 0) {
      run_every_turn();
    } else if (args_.turn >= length_) {
      args_.position == 0 ? pass_on_state() : clear_padding(args_.turn);
    } else {
      static_for<kLast + 1>([&](auto position) {
        constexpr int kPosition = decltype(position)::value;
        if constexpr (kPosition == 0 || products_follow(kPosition - 1)) {
          if (args_.position == kPosition) run_from<kPosition>(place(args_.turn));
        }
      });
    }
  }

 private:
  RNNFUSE_INLINE Place place(Index turn) const {
    if (turn >= length_) return {};
    const auto& call = args_.call;
    Index row =
        call.row(direction_, sequence_, length_, Pass::kBackward ? length_ - 1 - turn : turn);
    Index cell = row * call.directions + direction_;
    return {true, call.restarts && call.restarts[cell], cell, row};
  }

  template <class Body>
  RNNFUSE_INLINE void each_unit(Body body) const {
    const int threads = ptx::block_threads();
    for (int unit = ptx::block_index(1) * threads + ptx::thread_index(); unit < args_.hidden;
         unit += ptx::grid_blocks(1) * threads) {
      typename Pass::Base base(args_, sequence_, direction_, unit);
      body(base);
    }
  }

  // What no step will write: the state of a sequence of no steps, and a row of padding.
  RNNFUSE_INLINE void pass_on_state() const {
    each_unit([](auto& base) { base.open(), base.close(), base.store(); });
  }
  RNNFUSE_INLINE void clear_padding(Index time) const {
    const auto& call = args_.call;
    if (call.offsets) return;
    const Index row = call.row_at(time, sequence_);
    each_unit([&](auto& base) { base.clear({false, false, row * call.directions + direction_}); });
  }

  // With no product to wait for, one launch is enough.
  RNNFUSE_INLINE void run_every_turn() {
    pass_on_state();
    for (Index turn = 0; turn < length_; ++turn) {
      const Place at = place(turn);
      static_for<kNorms>([&](auto n) { statistics_[n.value] = {}; });
      static_for<kLast + 1>([&](auto position) {
        constexpr int kPosition = decltype(position)::value;
        each_unit([&](typename Pass::Base& base) {
          View now(base, at, statistics_);
          if constexpr (kPosition == 0) now.enter();
          now.template run<stage_at(kPosition)>();
          if constexpr (kPosition == kLast) now.leave();
          if (kPosition == kLast && turn + 1 == length_) base.close();
          base.store();
        });
        reduce_norms<kPosition>();
      });
    }
    for (Index time = length_; time < args_.call.steps; ++time) clear_padding(time);
  }

  template <int kPosition>
  RNNFUSE_INLINE void reduce_norms() {
    static_for<kNorms>([&](auto n) {
      constexpr Norm kNorm = Cell::layout().norm[decltype(n)::value];
      if constexpr (kNorm.stage == source_stage(kPosition)) {
        const auto size = StateOf<Storage>(kNorm.values) * args_.hidden;
        statistics_[n.value].template reduce<kNorm.reduction>(size);
      }
    });
  }

  // `at` is the same for a whole block, so all its threads reach a norm's barriers or none does.
  template <int kPosition>
  RNNFUSE_INLINE void run_from(const Place at) {
    constexpr bool kWraps = kPosition == kLast;
    const Place next = kWraps ? place(args_.turn + 1) : at;
    each_unit([&](typename Pass::Base& base) {
      if constexpr (kPosition == 0) base.open();
      // Past a sequence's end the loads of the next step go to a row that exists, and are unused.
      const Place ahead = next.active ? next : at;
      View now(base, at, statistics_), then(base, ahead, statistics_);
      if constexpr (kPosition == 0) now.enter();
      now.template run<stage_at(kPosition)>();
      if constexpr (kWraps) {
        now.leave();
        if (next.active) {
          then.enter();
          then.template run<stage_at(0)>();
        } else {
          base.close();
        }
      }
      base.store();
    });

    constexpr int kDone = kWraps ? 0 : kPosition;
    if constexpr (!products_follow(kDone)) {
      if (!next.active) return;
      reduce_norms<kDone>();
      run_from<kDone + 1>(next);
    }
  }

  const StepArguments<Cell, Storage>& args_;
  const int sequence_, direction_;
  const Index length_;
  typename Pass::Statistic statistics_[kNorms ? kNorms : 1];
};

}  // namespace rnnfuse::step
