// What a thread holds for the whole of a job, and what it does alike in both passes.
#pragma once

#include "cuda/resident/exchange.h"
#include "cuda/resident/norms.h"
#include "cuda/resident/product.h"
#include "cuda/resident/rows.h"

namespace rnnfuse::resident {

// `Pass` derives from this. It provides `step`, `streams`, which visits what it reads at every
// step, `clear`, which zeroes a row of padding, and `catch_up`, which writes whatever the last step
// left unwritten.
template <class T, class Pass>
class Worker {
 public:
  using Storage = typename T::Storage;
  using Args = typename T::Args;
  using Exchange = typename T::Exchange;

  static constexpr int kStages = T::layout().stages;
  static constexpr int kStates = T::layout().states;
  static constexpr int kSequences = T::kAllStates ? kStates : 1;  // returned at every step

  RNNFUSE_INLINE Worker(const Args& args, Exchange& exchange, Job job)
      : args_(args),
        exchange_(exchange),
        direction_(job.direction),
        rows_(args, seat_, job),
        norms_(seat_),
        partials_at_(
            ptx::pin<int>((seat_.tile() * T::kQuads * kLanes + seat_.lane) * sizeof(Pair))),
        product_(seat_, args.matrices[direction_]) {
    RNNFUSE_UNROLL
    for (int k = 0; k < kVectors; ++k) {
      const Storage* vector = args.vectors[direction_][k];
      typename T::Element pair;
      if (vector && seat_.real()) pair.load(vector + seat_.unit(), seat_.whole());
      vectors_[k] = pair.value();
    }
    RNNFUSE_UNROLL
    for (int r = 0; r < T::kOwned; ++r) {
      if (T::kDropout)
        dropout_mask_[r] = load_state(r, 0, [&](Index at) { return args.dropout_mask[at]; });
      static_for<kStates>([&](auto state) {
        constexpr int k = decltype(state)::value;
        constexpr float kDefault = T::kBackward ? 0 : T::layout().initial[k];
        auto enter = [&](Index at) { return args.enter(k, at); };
        carried_[r][k] = args.entering[k] ? load_state(r, k, enter) : Pair(kDefault);
      });
    }
  }

  RNNFUSE_INLINE void run() {
    Pass& pass = static_cast<Pass&>(*this);
    load(/*ahead=*/0);
    RNNFUSE_UNROLL
    for (int r = 0; r < T::kOwned; ++r) finish_idle(r);
    RNNFUSE_UNROLL_BY(1)
    for (int step = rows_.steps(); step > 0; --step) {
      pass.streams([](auto& stream) { stream.advance(); });
      RNNFUSE_UNROLL
      for (int r = 0; r < T::kOwned; ++r) restart_[r] = next_restart_[r];
      pass.step();
      RNNFUSE_UNROLL
      for (int r = 0; r < T::kOwned; ++r) {
        if (rows_.left(r) == 1) store_state(r);
      }
      rows_.advance();
      exchange_.next_step();
    }
    pass.catch_up();
  }

  // The part of a cell's `unit` that both passes have.
  struct Unit {
    using Taped = typename T::Storage;
    Pass& pass;
    int r;
    RNNFUSE_INLINE Pair vector(int k) const { return pass.vectors_[k]; }
    RNNFUSE_INLINE Pair dropped(Pair v) const {
      return T::kDropout ? v * pass.dropout_mask_[r] : v;
    }
  };

 protected:
  static constexpr int kVectors = T::layout().vectors;
  static constexpr int kPartialBytes = T::kTiles * T::kQuads * kLanes * sizeof(Pair);

  // A tensor of shape [rows, D, kCount, H].
  template <template <class, int> class View, int kCount>
  RNNFUSE_INLINE View<T, kCount> by_row(const Storage* tensor) const {
    constexpr int kWidth = kCount * T::kHidden;
    return {tensor, seat_, args_.directions * kWidth, direction_ * kWidth};
  }

  // The states that are returned for every step, or their gradients.
  template <class View>
  RNNFUSE_INLINE void open_sequences(View (&columns)[kSequences]) const {
    RNNFUSE_UNROLL
    for (int k = 0; k < kSequences; ++k) {
      const int width = T::width(k);
      columns[k] = {args_.sequences[k], seat_, args_.directions * width, direction_ * width};
      columns[k].confine(args_.sequences[k], seat_, width);
    }
  }

  // Calls `body(r)` for each quad of rows that this warp owns.
  template <class Body>
  RNNFUSE_INLINE void each_owned(Body body) const {
    if (!seat_.owner()) return;
    RNNFUSE_UNROLL
    for (int r = 0; r < T::kOwned; ++r) body(r);
  }

  // Before sending. What a generated cell sends need not depend on what it has read.
  RNNFUSE_INLINE void finish_reading() const {
    if constexpr (T::kGuarded) ptx::sync_block();
  }

  // Waits for what a product multiplies. A step's first product is its longest stretch with no
  // wait, so the next step's loads start here and arrive under it. In a cluster they must start
  // after the wait, whose fence stalls until every load has ended; a grid starts them before it
  // polls. Stores stall nothing, and go out while the peers' values travel.
  template <int kStage>
  RNNFUSE_INLINE const char* gather() {
    constexpr int kChannel = channel_after(kStage, kOperands);
    constexpr bool kFirst = kStage == T::first_product();
    constexpr bool kEarly = T::channel(kChannel).remote && !Exchange::kWaitDrainsLoads;
    if constexpr (kFirst && kEarly) fetch();
    if constexpr (kFirst) static_cast<Pass&>(*this).catch_up();
    const char* mailbox = exchange_.template receive<kChannel>();
    if constexpr (kFirst && !kEarly) fetch();
    return mailbox;
  }

  // Partial products are laid out by source, result, tile, quad and lane.
  static constexpr int partial_offset(int index, int quad) {
    return index * kPartialBytes + quad * kLanes * sizeof(Pair);
  }

  template <int kChannel, int kResults>
  RNNFUSE_INLINE Pair add_partials(const char* mailbox, int result, int r) const {
    constexpr Channel kIt = T::channel(kChannel);
    constexpr int kSources = kIt.bytes / kIt.fold / (kResults * kPartialBytes);
    static_assert(kSources * kIt.fold == (T::kBackward ? T::kBlocks : T::kSplit));
    const char* own = mailbox + (partials_at_ + partial_offset(0, seat_.quad(0)));
    Pair sum = at<Pair>(own + partial_offset(result, r * T::kSplit));
    RNNFUSE_UNROLL
    for (int source = 1; source < kSources; ++source) {
      sum += at<Pair>(own + partial_offset(source * kResults + result, r * T::kSplit));
    }
    return sum;
  }

  // For each norm n after this stage and each owned r: every block gets `of_tile(n, norm, r)`,
  // and then `of_row(n, norm, r, tiles)` sees what all tiles gave.
  template <int kStage, class OfTile, class OfRow>
  RNNFUSE_INLINE void share_sums(OfTile of_tile, OfRow of_row) {
    constexpr int kChannel = channel_after(kStage, kSums);
    constexpr int kFirst = T::norms_after(kStage).first, kCount = T::norms_after(kStage).count;
    static_assert(T::channel(kChannel).bytes == kCount * Norms<T>::kBytes);
    finish_reading();
    each_owned([&](int r) {
      Pair sums[kCount];
      each_norm<kStage>([&](int n, Norm norm) { sums[n - kFirst] = of_tile(n, norm, r); });
      int place = norms_.place(seat_.group_tile(), seat_.quad(r));
      RNNFUSE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        broadcast<T, kChannel, kLanes / kQuadRows>(exchange_, place, i * Norms<T>::kBytes,
                                                   pack(sums[i]), seat_.g());
      }
    });
    const char* mailbox = exchange_.template receive<kChannel>();
    each_owned([&](int r) {
      each_norm<kStage>(
          [&](int n, Norm norm) { of_row(n, norm, r, mailbox + (n - kFirst) * Norms<T>::kBytes); });
    });
  }

  const Args& args_;
  Exchange& exchange_;
  const Seat<T> seat_;
  const int direction_;
  Rows<T> rows_;
  const Norms<T> norms_;
  const int partials_at_;
  const TileMatmul<T> product_;
  Pair carried_[T::kOwned][kStates + T::layout().held];  // the state, or its gradient
  unsigned restart_[T::kOwned];

 private:
  template <int kStage, class Body>
  static RNNFUSE_INLINE void each_norm(Body body) {
    static_for<T::layout().norms>([&](auto n) {
      constexpr Norm kNorm = T::layout().norm[decltype(n)::value];
      if constexpr (kNorm.stage == kStage)
        body(decltype(n)::value, Norm{kNorm.stage, kNorm.values, kNorm.reduction});
    });
  }

  // Whether this thread has units of a tensor of this width, for its r-th sequence.
  RNNFUSE_INLINE bool holds(int r, int width) const {
    return seat_.owner() && seat_.unit() < width && rows_.sequence(r) < args_.batch;
  }

  RNNFUSE_INLINE Index state_offset(int r, int k) const {
    return (Index{direction_} * args_.batch + rows_.sequence(r)) * T::width(k) + seat_.unit();
  }

  // From a tensor shaped like state k.
  template <class Read>
  RNNFUSE_INLINE Pair load_state(int r, int k, Read read) const {
    const Index at = state_offset(r, k);
    return {holds(r, T::width(k)) ? read(at) : 0, holds(r, T::width(k) - 1) ? read(at + 1) : 0};
  }

  RNNFUSE_INLINE void store_state(int r) const {
    RNNFUSE_UNROLL
    for (int k = 0; k < kStates; ++k) {
      const Index at = state_offset(r, k);
      if (seat_.unit() < T::width(k)) args_.leave(k, at, carried_[r][k].x);
      if (seat_.unit() + 1 < T::width(k)) args_.leave(k, at + 1, carried_[r][k].y);
    }
  }

  // What no step will write: rows of padding, and the state of a sequence of no steps.
  RNNFUSE_INLINE void finish_idle(int r) {
    if (!holds(r, T::kHidden)) return;
    if (rows_.left(r) == 0) store_state(r);
    RNNFUSE_UNROLL_BY(1)
    for (int time = rows_.left(r); !T::kPacked && time < args_.steps; ++time) {
      const unsigned row = time * args_.time_stride + rows_.sequence(r) * args_.batch_stride;
      static_cast<Pass&>(*this).clear({row, true});
    }
  }

  RNNFUSE_INLINE void load(int ahead) {
    static_cast<Pass&>(*this).streams([&](auto& stream) { stream.load(rows_, ahead); });
    RNNFUSE_UNROLL
    for (int r = 0; r < T::kOwned; ++r) {
      if (T::kRestarts && rows_(r, ahead).live) {
        next_restart_[r] =
            args_.restarts[Index{rows_(r, ahead).index} * args_.directions + direction_];
      }
    }
  }

  RNNFUSE_INLINE void fetch() {
    load(/*ahead=*/1);
    static_cast<Pass&>(*this).streams([&](auto& stream) { stream.prefetch(rows_, seat_); });
    rows_.fetch();
  }

  Pair vectors_[kVectors], dropout_mask_[T::kOwned];
  unsigned next_restart_[T::kOwned] = {};
};

}  // namespace rnnfuse::resident
