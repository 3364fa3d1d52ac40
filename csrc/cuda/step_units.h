// The step tier's `unit` objects (see cells/layout.h): one hidden unit of one sequence.
//
// A unit loads all that any stage could read before a stage runs. The compiler drops what is not
// used, and the rest is in flight together instead of queueing behind the stage's stores.
#pragma once

#include "cells/layout.h"
#include "cuda/arguments.h"
#include "cuda/static_for.h"

namespace rnnfuse::step {

template <class Cell, class Storage>
struct StepArguments {
  Arguments<Cell, Storage> call;
  StateOf<Storage>* state;  // [states + held, D, B, H], between launches
  StateOf<Storage>* held;   // [adjoints, D, B, H]: this step's, of those that have no column
  // Each map has its own copy of what it multiplies, so a phase is one batched product. Going
  // backward, that splits the long sum over the gates between blocks.
  Storage* fed;                // [D, maps, B, H]
  StateOf<Storage>* products;  // [D, maps, B, H]
  Index turn;                  // how many steps of each sequence are behind this one
  alignas(8) int position;     // the first stage to run, counted in the order of the pass
  alignas(8) int hidden;
  alignas(8) int output_width;
};

// The step that a block's sequence is at.
struct Place {
  bool active = false;
  bool restarts = false;
  Index cell = 0;  // row * D + direction
  Index row = 0;
};

// What both passes have in common. `carried` is the state, or its gradient.
template <class Cell, class Storage>
struct Unit {
  using Real = StateOf<Storage>;
  static constexpr int kStates = Cell::layout().states;
  static constexpr int kCarried = kStates + Cell::layout().held;
  static constexpr int kMaps = Cell::layout().maps;
  static constexpr int kVectors = Cell::layout().vectors;

  const StepArguments<Cell, Storage>& args;
  const int sequence, direction, unit;
  Real carried[kCarried], products[kMaps ? kMaps : 1], vectors[kVectors], dropout_mask;
  bool changed[kCarried] = {};

  RNNFUSE_INLINE Unit(const StepArguments<Cell, Storage>& args, int sequence, int direction,
                      int unit)
      : args(args), sequence(sequence), direction(direction), unit(unit) {
    RNNFUSE_UNROLL
    for (int k = 0; k < kCarried; ++k) carried[k] = args.state[in_state(k)];
    RNNFUSE_UNROLL
    for (int m = 0; m < kMaps; ++m) products[m] = args.products[in_scratch(m)];
    RNNFUSE_UNROLL
    for (int k = 0; k < kVectors; ++k) {
      const Storage* vector = args.call.vectors[direction][k];
      vectors[k] = vector ? widen(vector[unit]) : Real(0);
    }
    dropout_mask =
        args.call.dropout_mask && unit < width(0) ? args.call.dropout_mask[in_given(0)] : Real(1);
  }

  RNNFUSE_INLINE Index in_slots(Index outer, Index slots, Index slot) const {
    return (outer * slots + slot) * args.hidden + unit;
  }
  RNNFUSE_INLINE Index in_state(int k) const {
    return in_slots(k * args.call.directions + direction, args.call.batch, sequence);
  }
  RNNFUSE_INLINE Index in_scratch(int map) const {
    return in_slots(direction * kMaps + map, args.call.batch, sequence);
  }

  RNNFUSE_INLINE int width(int k) const { return k == 0 ? args.output_width : args.hidden; }
  // In the caller's tensor for state k.
  RNNFUSE_INLINE Index in_given(int k) const {
    return (Index{direction} * args.call.batch + sequence) * width(k) + unit;
  }

  // Where state k is returned for every step, or null.
  RNNFUSE_INLINE Storage* returned(int k, const Place& at) const {
    Storage* rows = args.call.sequences[k];
    return rows && unit < width(k) ? rows + at.cell * width(k) + unit : nullptr;
  }

  // Before a sequence's first step, and after its last.
  RNNFUSE_INLINE void open(bool backward) {
    static_for<kStates>([&](auto state) {
      constexpr int k = decltype(state)::value, kInitial = Cell::layout().initial[k];
      const bool given = args.call.entering[k] && unit < width(k);
      carry(k, given ? args.call.enter(k, in_given(k)) : Real(backward ? 0 : kInitial));
    });
  }
  RNNFUSE_INLINE void close() const {
    RNNFUSE_UNROLL
    for (int k = 0; k < kStates; ++k) {
      if (unit < width(k)) args.call.leave(k, in_given(k), carried[k]);
    }
  }

  // A narrow product leaves the rest of its row unwritten.
  RNNFUSE_INLINE Real product_of(int map, bool narrow) const {
    return narrow && unit >= args.output_width ? Real(0) : products[map];
  }

  RNNFUSE_INLINE void carry(int k, Real value) { carried[k] = value, changed[k] = true; }

  RNNFUSE_INLINE void store() const {
    RNNFUSE_UNROLL
    for (int k = 0; k < kCarried; ++k) {
      if (changed[k]) args.state[in_state(k)] = carried[k];
    }
  }

  RNNFUSE_INLINE Real vector(int k) const { return vectors[k]; }
  RNNFUSE_INLINE Real dropped(Real value) const { return value * dropout_mask; }
};

// Over a block, in a fixed order, given to every thread.
template <class Real, class Combine>
RNNFUSE_INLINE Real block_total(Real value, Combine combine) {
  Real* of_warps = reinterpret_cast<Real*>(ptx::shared_memory());
  RNNFUSE_UNROLL
  for (int mask = 16; mask > 0; mask /= 2) value = combine(value, ptx::shuffle_xor(value, mask));
  if (ptx::thread_index() % 32 == 0) of_warps[ptx::thread_index() / 32] = value;
  ptx::sync_block();
  Real total = of_warps[0];
  for (int warp = 1; warp < ptx::block_threads() / 32; ++warp)
    total = combine(total, of_warps[warp]);
  ptx::sync_block();  // before the next total overwrites these
  return total;
}

template <class Real>
RNNFUSE_INLINE Real block_sum(Real value) {
  return block_total(value, [](Real a, Real b) { return a + b; });
}

template <class TheCell, class Storage>
struct Forward {
  using Cell = TheCell;
  using Real = StateOf<Storage>;
  static constexpr bool kBackward = false;
  static constexpr int kInputs = Cell::layout().inputs;
  static constexpr int kTape = Cell::layout().tape;

  struct Base : Unit<Cell, Storage> {
    using Unit<Cell, Storage>::Unit;

    RNNFUSE_INLINE void open() { Unit<Cell, Storage>::open(kBackward); }

    // The weights' gradients read operands on the tape, in every row.
    RNNFUSE_INLINE void clear(const Place& padding) const {
      RNNFUSE_UNROLL
      for (int k = 0; k < Base::kStates; ++k) {
        if (Storage* to = this->returned(k, padding)) *to = {};
      }
      Storage* tape = this->args.call.tape;
      static_for<Cell::layout().operands>([&](auto operand) {
        constexpr int kSlot = Cell::layout().taped_operand(decltype(operand)::value);
        if (kSlot >= 0 && tape) tape[this->in_slots(padding.cell, kTape, kSlot)] = {};
      });
    }
  };

  // Welford's running mean and sum of squared deviations, which a large mean does not spoil.
  struct Statistic {
    Real count = 0, mean = 0, deviations = 0;
    Real sum = 0, largest = lowest();  // for the other reductions
    Moments<Real> moments = {};

    template <Norm::Reduction kReduction>
    RNNFUSE_INLINE void reduce(Real size) {
      if constexpr (kReduction == Norm::kSum) {
        moments.mean = block_sum(sum);
      } else if constexpr (kReduction == Norm::kMax) {
        moments.mean = block_total(largest, [](Real a, Real b) { return greater(a, b); });
      } else {
        moments.mean = block_sum(count * mean) / size;
        Real offset = mean - moments.mean;
        Real variance = block_sum(deviations + count * offset * offset) / size;
        moments.scale = inverse_sqrt(variance + Real(kNormEpsilon));
      }
    }
  };

  // A unit at one step.
  struct View {
    using Taped = Storage;
    Base& base;
    const Place& at;
    Statistic* statistics;
    Real inputs[kInputs];

    RNNFUSE_INLINE View(Base& base, const Place& at, Statistic* statistics)
        : base(base), at(at), statistics(statistics) {
      const auto& call = base.args.call;
      const Storage* row = call.inputs + at.row * call.input_row_stride +
                           base.direction * call.input_direction_stride;
      RNNFUSE_UNROLL
      for (int k = 0; k < kInputs; ++k) inputs[k] = widen(row[base.in_slots(0, 0, k)]);
    }

    RNNFUSE_INLINE void enter() {
      if (!at.restarts) return;
      static_for<Base::kStates>([&](auto k) {
        constexpr int kInitial = Cell::layout().initial[decltype(k)::value];
        base.carry(k.value, kInitial);
      });
    }

    template <int kStage>
    RNNFUSE_INLINE void run() {
      Cell::template forward<kStage>(*this);
    }

    RNNFUSE_INLINE void leave() {
      RNNFUSE_UNROLL
      for (int k = 0; k < Base::kStates; ++k) {
        if (Storage* to = base.returned(k, at)) *to = narrow<Storage>(state(k));
      }
    }

    RNNFUSE_INLINE Real vector(int k) const { return base.vector(k); }
    RNNFUSE_INLINE Real dropped(Real value) const { return base.dropped(value); }
    RNNFUSE_INLINE Real input(int k) const { return inputs[k]; }
    RNNFUSE_INLINE Real state(int k) const { return base.carried[k]; }
    RNNFUSE_INLINE void set_state(int k, Real value) { base.carry(k, value); }
    RNNFUSE_INLINE Moments<Real> moments(int norm) const { return statistics[norm].moments; }

    RNNFUSE_INLINE void feed(int operand, Real value) {
      static_for<Base::kMaps>([&](auto m) {
        constexpr Map kMap = Cell::layout().map[decltype(m)::value];
        if (kMap.operand == operand)
          base.args.fed[base.in_scratch(m.value)] = narrow<Storage>(value);
      });
    }

    RNNFUSE_INLINE Real product(int map) const {
      Real result = 0;
      static_for<Base::kMaps>([&](auto m) {
        constexpr Map kMap = Cell::layout().map[decltype(m)::value];
        if (m.value == map) result = base.product_of(m.value, kMap.narrow_result);
      });
      return result;
    }

    RNNFUSE_INLINE void observe(int norm, int, Real value) {
      Statistic& seen = statistics[norm];
      Real offset = value - seen.mean;
      seen.sum += value, seen.largest = greater(seen.largest, value);
      seen.count += 1;
      seen.mean += offset * reciprocal(seen.count);
      seen.deviations += offset * (value - seen.mean);
    }

    RNNFUSE_INLINE void save(int k, Real value) {
      Storage* tape = base.args.call.tape;
      if (tape) tape[base.in_slots(at.cell, kTape, k)] = narrow<Storage>(value);
    }
  };
};

template <class TheCell, class Storage, class Emission>
struct Backward {
  using Cell = TheCell;
  using Real = StateOf<Storage>;
  static constexpr bool kBackward = true;
  static constexpr int kTape = Cell::layout().tape;

  // Each sequence has its own part of the sums.
  struct Base : Unit<Cell, Storage> {
    Real sums[Emission::kSums];
    bool added[Emission::kSums] = {};

    RNNFUSE_INLINE Base(const StepArguments<Cell, Storage>& args, int sequence, int direction,
                        int unit)
        : Unit<Cell, Storage>(args, sequence, direction, unit) {
      RNNFUSE_UNROLL
      for (int k = 0; k < Emission::kSums; ++k) sums[k] = stored_sum(k);
    }

    RNNFUSE_INLINE Real& stored_sum(int k) const {
      const Index part = Index{this->sequence} * this->args.call.directions + this->direction;
      return this->args.call.sums[this->in_slots(part, Emission::kSums, k)];
    }
    RNNFUSE_INLINE Storage& column(const Place& at, int k) const {
      return this->args.call.emitted[this->in_slots(at.cell, Emission::kColumns, k)];
    }

    RNNFUSE_INLINE void open() {
      Unit<Cell, Storage>::open(kBackward);
      RNNFUSE_UNROLL
      for (int k = 0; k < Emission::kSums; ++k) sums[k] = 0, added[k] = true;
    }

    RNNFUSE_INLINE void store() const {
      Unit<Cell, Storage>::store();
      RNNFUSE_UNROLL
      for (int k = 0; k < Emission::kSums; ++k) {
        if (added[k]) stored_sum(k) = sums[k];
      }
    }

    RNNFUSE_INLINE void clear(const Place& padding) const {
      RNNFUSE_UNROLL
      for (int k = 0; k < Emission::kColumns; ++k) column(padding, k) = {};
    }
  };

  struct Statistic {
    Pooled<Real> pooled = {};

    template <Norm::Reduction kReduction>
    RNNFUSE_INLINE void reduce(Real size) {
      if constexpr (kReduction == Norm::kMoments) {
        pooled.grad = block_sum(pooled.grad) / size;
        pooled.weighted = block_sum(pooled.weighted) / size;
      } else if constexpr (kReduction == Norm::kSum) {
        pooled.grad = block_sum(pooled.grad);
      }
    }
  };

  struct View {
    using Taped = Storage;
    Base& base;
    const Place& at;
    Statistic* statistics;
    Real tape[kTape], upstream[Base::kStates];

    RNNFUSE_INLINE View(Base& base, const Place& at, Statistic* statistics)
        : base(base), at(at), statistics(statistics) {
      RNNFUSE_UNROLL
      for (int k = 0; k < kTape; ++k) {
        tape[k] = widen(base.args.call.tape[base.in_slots(at.cell, kTape, k)]);
      }
      RNNFUSE_UNROLL
      for (int k = 0; k < Base::kStates; ++k) {
        const Storage* from = base.returned(k, at);
        upstream[k] = from ? widen(*from) : Real(0);
      }
    }

    RNNFUSE_INLINE void enter() {
      RNNFUSE_UNROLL
      for (int k = 0; k < Base::kStates; ++k) set_grad(k, grad(k) + upstream[k]);
    }

    template <int kStage>
    RNNFUSE_INLINE void run() {
      Cell::template backward<kStage>(*this);
    }

    RNNFUSE_INLINE void leave() {
      if (!at.restarts) return;
      RNNFUSE_UNROLL
      for (int k = 0; k < Base::kStates; ++k) set_grad(k, 0);
    }

    RNNFUSE_INLINE Real vector(int k) const { return base.vector(k); }
    RNNFUSE_INLINE Real dropped(Real value) const { return base.dropped(value); }
    RNNFUSE_INLINE Real saved(int k) const { return tape[k]; }
    RNNFUSE_INLINE Real grad(int k) const { return base.carried[k]; }
    RNNFUSE_INLINE void set_grad(int k, Real value) { base.carry(k, value); }
    RNNFUSE_INLINE Pooled<Real> pooled(int norm) const { return statistics[norm].pooled; }

    RNNFUSE_INLINE void emit(int adjoint, Real value) {
      Storage stored = narrow<Storage>(value);
      if (Emission::adjoint(adjoint) >= 0) {
        base.column(at, Emission::adjoint(adjoint)) = stored;
      } else {
        base.args.held[base.in_state(adjoint)] = value;
      }
      if (const int k = Emission::sum(adjoint); k >= 0) base.sums[k] += value, base.added[k] = true;
      static_for<Base::kMaps>([&](auto m) {
        constexpr Map kMap = Cell::layout().map[decltype(m)::value];
        if (kMap.adjoint == adjoint) base.args.fed[base.in_scratch(m.value)] = stored;
      });
    }

    RNNFUSE_INLINE Real emitted(int adjoint) const {
      const int column = Emission::adjoint(adjoint);
      return column >= 0 ? widen(base.column(at, column)) : base.args.held[base.in_state(adjoint)];
    }

    RNNFUSE_INLINE Real operand_grad(int operand) const {
      Real sum = 0;
      static_for<Base::kMaps>([&](auto m) {
        constexpr Map kMap = Cell::layout().map[decltype(m)::value];
        if (kMap.operand == operand) sum += base.product_of(m.value, kMap.narrow_operand);
      });
      return sum;
    }

    RNNFUSE_INLINE void refeed(int operand, Real value) {
      const int column = Emission::operand(operand);
      if (column >= 0) base.column(at, column) = narrow<Storage>(value);
    }

    RNNFUSE_INLINE void pool(int norm, Real grad, Real weighted) {
      statistics[norm].pooled.grad += grad;
      statistics[norm].pooled.weighted += weighted;
    }
  };
};

}  // namespace rnnfuse::step
