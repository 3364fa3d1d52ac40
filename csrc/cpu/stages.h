// A cell's stages, compiled as loops over rows and vectors of units. This is the only code that is
// instantiated for each cell: the time loops call it through a `StageTable`.
#pragma once

#include "cpu/matrix.h"

namespace rnnfuse {
inline namespace RNNFUSE_ISA {

// Where one thread's stages find their rows, each starting at the thread's first unit. Slots are
// `own` apart in its private buffers and `whole` apart in those it shares with its shard.
template <class T>
struct Frame {
  Index own, whole;
  const T* vectors;      // private
  Rows<T> state;         // private; the state's gradient in backward
  Rows<T> dropout_mask;  // private; may be null
  Rows<T> products;      // private: of the maps, or in backward the gradients of the operands
  Rows<T> statistics;    // private: two scalars for each norm
  Rows<T> summands;      // shared: what the statistics are taken over
  T** tape;              // shared, a pointer for each row; they are null in inference

  // Forward, private. Results of one product follow each other with no padding between them, so
  // the spare lanes of a slot's last vector hold another slot's values. Nothing reads those lanes.
  Index input_slot;
  const Index* product_at;
  Rows<T> inputs;
  Rows<T> operands;  // forward, shared
  Rows<T> adjoints;  // backward, shared
  Strips<T> refed;   // backward, shared: the operands, packed for the weight gradients
};

// A norm's first slot in `summands`. Backward needs two.
constexpr int first_summand(int norm) { return kMaxNormValues * norm; }

// The `unit` of cells/layout.h.
template <class Stored>
struct Unit {
  using Taped = Stored;
  using T = Wide<Stored>;
  using V = Vec<T>;
  const Frame<T>& frame;
  Index row, column;
  T* tape;

  RNNFUSE_INLINE T* own(Rows<T> rows, int slot) const {
    return rows[row] + slot * frame.own + column;
  }
  RNNFUSE_INLINE T* shared(Rows<T> rows, int slot) const {
    return rows[row] + slot * frame.whole + column;
  }
  RNNFUSE_INLINE V statistic(int k) const { return broadcast(frame.statistics[row][k]); }

  RNNFUSE_INLINE V vector(int k) const { return load(frame.vectors + k * frame.own + column); }
  RNNFUSE_INLINE V dropped(V v) const {
    return frame.dropout_mask.data ? v * load(own(frame.dropout_mask, 0)) : v;
  }

  RNNFUSE_INLINE V input(int k) const {
    return load(frame.inputs[row] + k * frame.input_slot + column);
  }
  RNNFUSE_INLINE V state(int k) const { return load(own(frame.state, k)); }
  RNNFUSE_INLINE void set_state(int k, V v) const { store(own(frame.state, k), v); }
  RNNFUSE_INLINE void feed(int k, V v) const { store(shared(frame.operands, k), v); }
  RNNFUSE_INLINE V product(int m) const {
    return load(frame.products[row] + frame.product_at[m] + column);
  }
  RNNFUSE_INLINE void observe(int n, int j, V v) const {
    store(shared(frame.summands, first_summand(n) + j), v);
  }
  RNNFUSE_INLINE Moments<V> moments(int n) const {
    return {statistic(2 * n), statistic(2 * n + 1)};
  }
  RNNFUSE_INLINE void save(int k, V v) const {
    if (tape) store(tape + k * frame.whole + column, v);
  }

  RNNFUSE_INLINE V saved(int k) const { return load(tape + k * frame.whole + column); }
  RNNFUSE_INLINE V grad(int k) const { return state(k); }
  RNNFUSE_INLINE void set_grad(int k, V v) const { set_state(k, v); }
  RNNFUSE_INLINE void emit(int k, V v) const { store(shared(frame.adjoints, k), v); }
  RNNFUSE_INLINE V emitted(int k) const { return load(shared(frame.adjoints, k)); }
  RNNFUSE_INLINE V operand_grad(int k) const { return load(own(frame.products, k)); }
  RNNFUSE_INLINE void refeed(int k, V v) const {
    store(frame.refed[uint64_t(k * frame.whole + column) / kLanes<T>] + row * kLanes<T>, v);
  }
  RNNFUSE_INLINE void pool(int n, V a, V b) const { observe(n, 0, a), observe(n, 1, b); }
  RNNFUSE_INLINE Pooled<V> pooled(int n) const { return {statistic(2 * n), statistic(2 * n + 1)}; }
};

template <class Stored, class Cell, int kStage, bool kBackward>
void run_stage(const Frame<Wide<Stored>>& shared_frame, Index rows) {
  const auto frame = shared_frame;  // a local copy cannot alias what the stage stores
  for (Index row = 0; row < rows; ++row) {
    auto* const tape = frame.tape[row];
    for (Index column = 0; column < frame.own; column += kLanes<Wide<Stored>>) {
      Unit<Stored> unit{frame, row, column, tape};
      if constexpr (kBackward) {
        Cell::template backward<kStage>(unit);
      } else {
        Cell::template forward<kStage>(unit);
      }
    }
  }
}

template <class T>
struct StageTable {
  using Stage = void (*)(const Frame<T>&, Index rows);
  Layout cell;
  Stage forward[kMaxStages], backward[kMaxStages];
};

template <class Stored, class Cell, int... kStage>
constexpr StageTable<Wide<Stored>> compile(std::integer_sequence<int, kStage...>) {
  return {Cell::layout(),
          {run_stage<Stored, Cell, kStage, false>...},
          {run_stage<Stored, Cell, kStage, true>...}};
}

template <class Stored, class Cell>
constexpr auto kStageTable =
    compile<Stored, Cell>(std::make_integer_sequence<int, Cell::layout().stages>());

}  // namespace RNNFUSE_ISA
}  // namespace rnnfuse
