// A backward step: the forward one, transposed. Between two stages, a block gathers its own
// adjoints, each warp multiplies them into gradients for its share of the group, and every owner
// adds up what the blocks sent it, in the order of their ranks. That moves one value for each
// operand, where gathering the group's adjoints would move one for each map.
#pragma once

#include "cuda/resident/worker.h"

namespace rnnfuse::resident {

template <class T>
class Backward : public Worker<T, Backward<T>> {
  using Base = Worker<T, Backward>;
  using Base::carried_, Base::exchange_, Base::norms_, Base::product_, Base::rows_, Base::seat_;
  using Emission = typename T::Emission;
  static constexpr int kTape = T::layout().tape;
  static constexpr int kAdjoints = T::layout().adjoints;
  static constexpr int kStripBytes = TileMatmul<T>::kStripBytes;
  // So many blocks' gradients are computed together, then sent while the next are computed.
  static constexpr int kBlocksAtOnce =
      clamp(8 / T::kQuads / (T::kTensorCores ? 2 : 4), 1, T::kShare);

 public:
  RNNFUSE_INLINE Backward(const typename Base::Args& args, typename T::Exchange& exchange, Job job)
      : Base(args, exchange, job),
        tape_(this->template by_row<Stream, kTape>(args.tape)),
        columns_(this->template by_row<Column, Emission::kColumns>(args.emitted)) {
    this->open_sequences(sequences_);
  }

  RNNFUSE_INLINE void run() {
    Base::run();
    store_sums();
  }

  template <class Visit>
  RNNFUSE_INLINE void streams(Visit visit) {
    visit(tape_);
    RNNFUSE_UNROLL
    for (auto& sequence : sequences_) visit(sequence);
  }

  RNNFUSE_INLINE void step() {
    static_for<Base::kStages>([&](auto done) {
      constexpr int kStage = Base::kStages - 1 - decltype(done)::value;
      if constexpr (T::norms_after(kStage).count > 0) pool<kStage>();
      if constexpr (T::maps_after(kStage).count > 0) multiply<kStage>();
      this->each_owned([&](int r) {
        if constexpr (kStage == Base::kStages - 1) read_gradients(r);
        Unit unit{{*this, r}};
        T::Cell::template backward<kStage>(unit);
        if constexpr (kStage == 0 && T::kRestarts) restart(r);
      });
    });
  }

  RNNFUSE_INLINE void clear(Row row) const {
    RNNFUSE_UNROLL
    for (int k = 0; k < Emission::kColumns; ++k) columns_.store(row, k, 0);
  }

  RNNFUSE_INLINE void catch_up() const {}

 private:
  struct Unit : Base::Unit {
    using Base::Unit::pass, Base::Unit::r;
    RNNFUSE_INLINE Pair saved(int k) const { return pass.tape_(r, k); }
    RNNFUSE_INLINE Pair grad(int k) const { return pass.carried_[r][k]; }
    RNNFUSE_INLINE void set_grad(int k, Pair v) { pass.carried_[r][k] = v; }
    RNNFUSE_INLINE void emit(int k, Pair v) {
      pass.emitted_[r][k] = v;
      pass.write(r, Emission::adjoint(k), v);
      if (Emission::sum(k) >= 0 && pass.rows_(r).live) pass.sums_[Emission::sum(k)] += v;
    }
    RNNFUSE_INLINE Pair emitted(int k) const { return pass.emitted_[r][k]; }
    RNNFUSE_INLINE Pair operand_grad(int k) const { return pass.operand_grads_[r][k]; }
    RNNFUSE_INLINE void refeed(int k, Pair v) { pass.write(r, Emission::operand(k), v); }
    RNNFUSE_INLINE void pool(int n, Pair a, Pair b) { pass.pooled_[r][n] = {a, b}; }
    RNNFUSE_INLINE Pooled<Pair> pooled(int n) const { return pass.pooled_[r][n]; }
  };

  RNNFUSE_INLINE void write(int r, int column, Pair value) const {
    if (column >= 0) columns_.store(rows_(r), column, value);
  }

  RNNFUSE_INLINE void read_gradients(int r) {
    RNNFUSE_UNROLL
    for (int k = 0; k < Base::kSequences; ++k) carried_[r][k] += sequences_[k](r, 0);
  }

  // Each warp that owns rows gives one part: the sums over all of them.
  RNNFUSE_INLINE void store_sums() const {
    if (!seat_.owner()) return;
    constexpr int kOwners = T::kQuads / T::kOwned;  // of a tile
    const Index part = rows_.sequence(0) / T::kRows * kOwners + seat_.share();
    const Index first = (part * this->args_.directions + this->direction_) * Emission::kSums;
    RNNFUSE_UNROLL
    for (int k = 0; k < Emission::kSums; ++k) {
      Pair sum = sums_[k];
      RNNFUSE_UNROLL
      for (int mask = 1; mask < kQuadRows; mask *= 2) sum += shuffle_xor(sum, mask);
      float* to = this->args_.sums + (first + k) * T::kHidden + seat_.unit();
      if (seat_.t() == 0 && seat_.real()) Stored<float, T::kEven>::store(to, sum, seat_.whole());
    }
  }

  RNNFUSE_INLINE void restart(int r) {
    RNNFUSE_UNROLL
    for (Pair& grad : carried_[r]) grad = select(this->restart_[r], 0, grad);
  }

  template <int kStage>
  RNNFUSE_INLINE void multiply() {
    constexpr int kGather = channel_after(kStage, kOperands);
    constexpr int kReduce = channel_after(kStage, kPartials);
    constexpr int kFirst = T::maps_after(kStage).first, kCount = T::maps_after(kStage).count;
    constexpr int kResults = T::operands_after(kStage);
    static_assert(T::channel(kGather).bytes == kCount * kStripBytes);

    // The mailbox holds a strip for each map.
    this->each_owned([&](int r) {
      auto send = exchange_.template sender<kGather>(seat_.block, product_.place());
      static_for<kCount>([&](auto map) {
        constexpr int kRank = decltype(map)::value,
                      kAdjoint = T::layout().map[kFirst + kRank].adjoint;
        auto bits = product_.encode(emitted_[r][kAdjoint]);
        send(0, kRank * kStripBytes + TileMatmul<T>::quad_offset(r), bits);
      });
    });
    const char* strips = this->template gather<kStage>();

    int place = this->partials_at_ + Base::partial_offset(seat_.block * kResults, 0);
    auto send = exchange_.template sender<kReduce>(seat_.share() * T::kShare, place);
    each_operand<T, kStage>([&](auto operand, int rank) {
      constexpr int kOperand = decltype(operand)::value;
      static_for<ceil_div(T::kShare, kBlocksAtOnce)>([&](auto round) {
        constexpr Run kMaps = T::maps_reading(kOperand);
        constexpr int kFirstBlock = decltype(round)::value * kBlocksAtOnce;
        constexpr int kBlocks = clamp(T::kShare - kFirstBlock, 1, kBlocksAtOnce);
        Pair partials[kBlocks][T::kQuads];
        product_.template backward<kMaps.count, kBlocks>(
            partials, kMaps.first, kFirstBlock, strips + (kMaps.first - kFirst) * kStripBytes);
        RNNFUSE_UNROLL
        for (int i = 0; i < kBlocks * T::kQuads; ++i) {
          int block = i / T::kQuads, quad = i % T::kQuads;
          if constexpr (T::kBlocks == 1) {
            operand_grads_[quad][kOperand] = partials[block][quad];
          } else {
            send(kFirstBlock + block, Base::partial_offset(rank, quad),
                 pack(partials[block][quad]));
          }
        }
        exchange_.flush();
      });
    });

    if constexpr (T::kBlocks > 1) {
      const char* mailbox = exchange_.template receive<kReduce>();
      this->each_owned([&](int r) {
        each_operand<T, kStage>([&](auto operand, int rank) {
          operand_grads_[r][decltype(operand)::value] =
              this->template add_partials<kReduce, kResults>(mailbox, rank, r);
        });
      });
    }
  }

  template <int kStage>
  RNNFUSE_INLINE void pool() {
    this->template share_sums<kStage>(
        [&](int n, Norm, int r) { return norms_.tile_pool(pooled_[r][n]); },
        [&](int n, Norm norm, int r, const char* tiles) {
          const int quad = seat_.quad(r);
          pooled_[r][n] = norm.reduction == Norm::kMoments
                              ? norms_.row_pool(tiles, quad, norm.values)
                              : Pooled<Pair>{norms_.row_total(tiles, quad, Norm::kSum)};
        });
  }

  Stream<T, kTape> tape_;
  Stream<T, 1> sequences_[Base::kSequences];
  const Column<T, Emission::kColumns> columns_;
  Pair sums_[Emission::kSums];  // over this thread's rows, of the adjoints of biases and gains

  // These live for one step.
  Pair emitted_[T::kOwned][kAdjoints], operand_grads_[T::kOwned][kMaxOperands];
  Pooled<Pair> pooled_[T::kOwned][kMaxNorms];  // this thread's share, and then the row's means
};

}  // namespace rnnfuse::resident
