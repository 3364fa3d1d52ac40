// A forward step. Between two stages, the whole group gets every operand, each warp multiplies its
// share of them, and the warps of a tile add up their partial products.
#pragma once

#include "cuda/resident/worker.h"

namespace rnnfuse::resident {

template <class T>
class Forward : public Worker<T, Forward<T>> {
  using Base = Worker<T, Forward>;
  using Base::carried_, Base::exchange_, Base::norms_, Base::product_, Base::rows_, Base::seat_;
  static constexpr int kInputs = T::layout().inputs;
  static constexpr int kTape = T::layout().tape;
  static constexpr int kStripBytes = TileMatmul<T>::kStripBytes;
  // When peers wait for this thread's operand, its stores can wait until that is on its way. That
  // takes registers, and gains nothing once a thread has several rows or stages to overlap.
  static constexpr bool kWriteLate = T::kBlocks > 1 && T::kOwned == 1 && Base::kStages == 2;

 public:
  RNNFUSE_INLINE Forward(const typename Base::Args& args, typename T::Exchange& exchange, Job job)
      : Base(args, exchange, job),
        inputs_(args.inputs, seat_, args.input_row_stride,
                job.direction * args.input_direction_stride),
        tape_(this->template by_row<Column, kTape>(args.tape)) {
    this->open_sequences(sequences_);
  }

  template <class Visit>
  RNNFUSE_INLINE void streams(Visit visit) {
    visit(inputs_);
  }

  RNNFUSE_INLINE void step() {
    if constexpr (T::kRestarts) this->each_owned([&](int r) { restart(r); });
    static_for<Base::kStages>([&](auto stage) {
      constexpr int kStage = decltype(stage)::value;
      this->each_owned([&](int r) {
        Unit unit{{*this, r}};
        T::Cell::template forward<kStage>(unit);
        if constexpr (kStage == Base::kStages - 1) finish(r);
      });
      if constexpr (T::maps_after(kStage).count > 0) multiply<kStage>();
      if constexpr (T::norms_after(kStage).count > 0) normalise<kStage>();
    });
  }

  // The weights' gradients read operands on the tape, in every row.
  RNNFUSE_INLINE void clear(Row row) const {
    RNNFUSE_UNROLL
    for (int k = 0; k < Base::kSequences; ++k) sequences_[k].store(row, 0, 0);
    static_for<T::kSave ? T::layout().operands : 0>([&](auto operand) {
      constexpr int kSlot = T::layout().taped_operand(decltype(operand)::value);
      if constexpr (kSlot >= 0) tape_.store(row, kSlot, 0);
    });
  }

  RNNFUSE_INLINE void catch_up() const {
    if (!kWriteLate || !unwritten_.row.live) return;
    write_results(unwritten_.row, unwritten_.states);
    RNNFUSE_UNROLL
    for (int k = 0; k < (T::kSave ? kTape : 0); ++k) {
      tape_.store(unwritten_.row, k, unwritten_.tape[k]);
    }
  }

 private:
  struct Unit : Base::Unit {
    using Base::Unit::pass, Base::Unit::r;
    RNNFUSE_INLINE Pair input(int k) const { return pass.inputs_(r, k); }
    RNNFUSE_INLINE Pair state(int k) const { return pass.carried_[r][k]; }
    RNNFUSE_INLINE void set_state(int k, Pair v) { pass.carried_[r][k] = v; }
    RNNFUSE_INLINE void feed(int k, Pair v) { pass.fed_[r][k] = v; }
    RNNFUSE_INLINE Pair product(int m) const { return pass.products_[r][m]; }
    RNNFUSE_INLINE void observe(int n, int j, Pair v) { pass.observed_[r][n][j] = v; }
    RNNFUSE_INLINE Moments<Pair> moments(int n) const { return pass.moments_[r][n]; }
    RNNFUSE_INLINE void save(int k, Pair v) {
      if constexpr (kWriteLate) {
        pass.saved_[k] = v;
      } else if constexpr (T::kSave) {
        pass.tape_.store(pass.rows_(r), k, v);
      }
    }
  };

  RNNFUSE_INLINE void restart(int r) {
    static_for<Base::kStates>([&](auto state) {
      constexpr int kState = decltype(state)::value;
      constexpr float kInitial = T::layout().initial[kState];
      carried_[r][kState] = select(this->restart_[r], kInitial, carried_[r][kState]);
    });
  }

  RNNFUSE_INLINE void finish(int r) {
    if constexpr (kWriteLate) {
      unwritten_.row = rows_(r);
      RNNFUSE_UNROLL
      for (int k = 0; k < Base::kStates; ++k) unwritten_.states[k] = carried_[r][k];
      RNNFUSE_UNROLL
      for (int k = 0; k < kTape; ++k) unwritten_.tape[k] = saved_[k];
    } else {
      write_results(rows_(r), carried_[r]);
    }
  }

  RNNFUSE_INLINE void write_results(Row row, const Pair* states) const {
    RNNFUSE_UNROLL
    for (int k = 0; k < Base::kSequences; ++k) sequences_[k].store(row, 0, states[k]);
  }

  template <int kStage>
  RNNFUSE_INLINE void multiply() {
    constexpr int kGather = channel_after(kStage, kOperands);
    constexpr int kReduce = channel_after(kStage, kPartials);
    constexpr int kFirst = T::maps_after(kStage).first, kCount = T::maps_after(kStage).count;
    constexpr int kOperandBytes = T::kSplit * kStripBytes;
    static_assert(T::channel(kGather).bytes == T::operands_after(kStage) * kOperandBytes);

    this->finish_reading();
    // The mailbox holds a strip for each operand and share.
    this->each_owned([&](int r) {
      each_operand<T, kStage>([&](auto operand, int rank) {
        auto bits = product_.encode(fed_[r][decltype(operand)::value]);
        int offset = rank * kOperandBytes + TileMatmul<T>::quad_offset(r);
        broadcast_tile<T, kGather>(exchange_, product_.place(), offset, bits, seat_.lane);
      });
    });
    const char* strips = this->template gather<kStage>();

    Pair partials[kCount][T::kQuads];
    each_operand<T, kStage>([&](auto operand, int rank) {
      constexpr Run kMaps = T::maps_reading(decltype(operand)::value);
      product_.template forward<kMaps.count>(partials + (kMaps.first - kFirst), kMaps.first,
                                             strips + rank * kOperandBytes);
    });

    if constexpr (T::kSplit == 1) {
      RNNFUSE_UNROLL
      for (int i = 0; i < kCount * T::kQuads; ++i) {
        products_[i / kCount][kFirst + i % kCount] = partials[i % kCount][i / kCount];
      }
    } else {
      int place = this->partials_at_ + Base::partial_offset(seat_.share() * kCount, 0);
      auto send = exchange_.template sender<kReduce>(seat_.block, place);
      RNNFUSE_UNROLL
      for (int i = 0; i < kCount * T::kQuads; ++i) {
        int m = i / T::kQuads, quad = i % T::kQuads;
        send(0, Base::partial_offset(m, quad), pack(partials[m][quad]));
      }
      const char* mailbox = exchange_.template receive<kReduce>();
      this->each_owned([&](int r) {
        RNNFUSE_UNROLL
        for (int m = 0; m < kCount; ++m) {
          products_[r][kFirst + m] = this->template add_partials<kReduce, kCount>(mailbox, m, r);
        }
      });
    }
  }

  template <int kStage>
  RNNFUSE_INLINE void normalise() {
    this->template share_sums<kStage>(
        [&](int n, Norm norm, int r) {
          const Pair* values = observed_[r][n];
          return norm.reduction == Norm::kMoments ? norms_.tile_moments(values, norm.values)
                                                  : norms_.tile_total(values[0], norm.reduction);
        },
        [&](int n, Norm norm, int r, const char* tiles) {
          const int quad = seat_.quad(r);
          moments_[r][n] = norm.reduction == Norm::kMoments
                               ? norms_.row_moments(tiles, quad, norm.values)
                               : Moments<Pair>{norms_.row_total(tiles, quad, norm.reduction)};
        });
  }

  Stream<T, kInputs> inputs_;
  Column<T, 1> sequences_[Base::kSequences];
  const Column<T, kTape> tape_;

  struct {
    Row row;
    Pair states[Base::kStates], tape[kTape];
  } unwritten_;

  // These live for one step.
  Pair saved_[kTape];
  Pair fed_[T::kOwned][kMaxOperands], products_[T::kOwned][kMaxMaps];
  Pair observed_[T::kOwned][kMaxNorms][kMaxNormValues];
  Moments<Pair> moments_[T::kOwned][kMaxNorms];
};

}  // namespace rnnfuse::resident
