// The one argument of every recurrence: a 64-bit word for each value, in the order in which
// `rnnfuse/backends/cuda/arguments.py` lists them. `rnnfuse/backends/gpu/recurrence.py` defines the
// tensors. D is the number of directions, B the batch size and H the hidden width; state 0 may be
// narrower. A pointer that a call does not use is null.
#pragma once

#include "cuda/math.h"

namespace rnnfuse {

using Index = long long;

template <class Cell, class Storage>
struct Arguments {
  using State = StateOf<Storage>;
  static constexpr int kStates = Cell::layout().states;
  static constexpr int kMaps = Cell::layout().maps ? Cell::layout().maps : 1;

  // Both passes. Backward has the gradients of the states and sequences in their place.
  const Index* offsets;                               // [steps]: each time's first row, if packed
  const Index* lengths;                               // [B]
  const unsigned char* restarts;                      // [rows, D]
  const State* dropout_mask;                          // [D, B, width]
  Storage* tape;                                      // [rows, D, tape, H]
  const Storage* matrices[2][kMaps];                  // [result, operand]
  const Storage* vectors[2][Cell::layout().vectors];  // [H]; null is zero
  const void* entering[kStates];                      // [D, B, width]; null is the default
  void* leaving[kStates];                             // [D, B, width]
  Storage* sequences[kStates];                        // [rows, D, width]

  // Forward.
  const Storage* inputs;  // [rows, D, inputs, H], with the two strides below
  Index input_row_stride;
  Index input_direction_stride;

  // Backward.
  Storage* emitted;  // [rows, D, columns, H]
  State* sums;       // [parts, D, sums, H]: the vectors' gradients, in parts that a tier chooses

  Index steps;
  Index time_stride;
  Index batch_stride;
  alignas(8) int batch;
  alignas(8) int directions;
  alignas(8) int reverse;
  alignas(8) int enters_narrow;  // as Storage, and not as State
  alignas(8) int leaves_narrow;

  RNNFUSE_INLINE State enter(int k, Index at) const {
    return enters_narrow ? widen(static_cast<const Storage*>(entering[k])[at])
                         : static_cast<const State*>(entering[k])[at];
  }

  RNNFUSE_INLINE void leave(int k, Index at, State value) const {
    if (!leaving[k]) return;
    if (leaves_narrow) {
      static_cast<Storage*>(leaving[k])[at] = narrow<Storage>(value);
    } else {
      static_cast<State*>(leaving[k])[at] = value;
    }
  }

  RNNFUSE_INLINE Index length(int sequence) const { return lengths ? lengths[sequence] : steps; }

  RNNFUSE_INLINE bool reversed(int direction) const { return (reverse != 0) != (direction == 1); }

  RNNFUSE_INLINE Index row_at(Index time, int sequence) const {
    return offsets ? offsets[time] + sequence : time * time_stride + sequence * batch_stride;
  }

  // Where a sequence of `length` steps is at its step `step`, which must lie in [0, length).
  RNNFUSE_INLINE Index row(int direction, int sequence, Index length, Index step) const {
    return row_at(reversed(direction) ? length - 1 - step : step, sequence);
  }
};

}  // namespace rnnfuse
