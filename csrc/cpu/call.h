// One layer's work as raw pointers. Python has checked every shape, and all but `Steps` are
// contiguous. The state and `dropout_mask` are float32 or float64, and the others of `dtype`. D is
// `directions`.
#pragma once

#include <cstdint>

#include "cells/layout.h"

namespace rnnfuse {

using Index = int64_t;

enum class Dtype { kFloat32, kFloat64, kBFloat16, kFloat16 };

constexpr int stored_bytes(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}

// Those that are not plain come packed, as quantised.h describes, and only to a forward pass.
enum class Matrices { kPlain, kInt8, kFloat16 };

// A step of a sequence: its time and its place in the batch, in the order that the caller's tensors
// have them. With packed input it is the row, and zero.
struct Place {
  Index outer, inner;
};

// A tensor with a dense row for each `Place`. Strides count elements.
struct Steps {
  void* data;
  Index outer_stride, inner_stride;

  template <class T>
  __attribute__((always_inline)) T* row(Place place) const {
    return static_cast<T*>(data) + place.outer * outer_stride + place.inner * inner_stride;
  }
};

struct Call {
  int cell;                 // its position in RNNFUSE_EACH_CELL, unless it is
  const Layout* generated;  // the start of a `StageTable` that was compiled at run time
  Dtype dtype;
  bool wide_parameters;  // they and their gradients are float32, though `dtype` has 16 bits
  Matrices input_matrix, matrices;  // both plain, or neither
  bool fused_dot;   // whether to use `FusedDot` if the matrices are int8, or else `BFloatDot`
  bool recomputed;  // a forward pass that keeps no tape, but that backward will repeat
  bool is_backward, reverse, batch_first;
  int directions, threads;
  Index steps, batch, rows, input_size, hidden, output_width;

  const int64_t* batch_sizes;  // [steps], or null
  const int64_t* lengths;      // [batch], or null
  Steps restarts;              // rows of D booleans, or null
  Steps x;                     // rows of input_size
  const void* dropout_mask;    // [D, batch, output_width], or null
  // The input matrix (null: none), the recurrent matrices, then the vectors (null: zeros).
  const void* parameters[2][kMaxParameters];
  // [D, batch, width]. Forward: the initial (null: the default) and final state. Backward: the
  // gradient of the final state (null: zero) and of the initial one.
  const void* state_in[kMaxStates];
  void* state_out[kMaxStates];
  // Rows of [D, width], or null. Forward writes each step's state to them; backward reads its
  // gradient from them.
  Steps sequences[kMaxStates];
  void* tape;  // [D, rows, layout.tape, hidden in whole vectors]; null in inference

  Steps grad_x[2];                           // like `x`, for each direction, or null
  void* grad_parameters[2][kMaxParameters];  // like `parameters`; all null if not wanted
};

struct Schedule;

// What each instruction set's build of kernels.cpp exports.
struct Kernels {
  int vector_bytes;
  Index (*workspace_bytes)(const Call&, const Schedule&);
  void (*work)(const Call&, const Schedule&, char* workspace, int thread);
  Index (*exercise)(Dtype, Matrices, bool fused_dot);  // see peak.h
};

}  // namespace rnnfuse
