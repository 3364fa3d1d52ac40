// The contract between a cell and the time loops that run it.
//
// A step is a chain of elementwise *stages*. Between two stages the loop does whatever needs a
// whole row: the products (`Map`) and the statistics (`Norm`) that the earlier stage fed. The
// backward pass visits the same stages in reverse, with the transposed products between them.
//
// A stage sees one hidden unit of one batch row (a scalar on a GPU, a SIMD vector of neighbouring
// units on a CPU) through a `unit` object. Every index is a compile-time constant that names a
// *slot*, a vector of the hidden width.
//
//   both passes   vector(k)               a per-unit parameter: a bias or a gain
//                 dropped(v)              v times the recurrent dropout mask
//   forward       input(k)                this step's input, after the input product
//                 state(k), set_state     carried in full precision; state 0 is the output
//                 feed(k, v)              operand k of the products that follow this stage
//                 product(m)              result of map m, until the step ends
//                 observe(n, j, v)        this unit's j-th value of norm n
//                 moments(n)              that norm's `Moments`, until the step ends
//                 save(k, v)              to the tape; nothing in inference
//   backward      saved(k)                from this step's tape
//                 grad(k), set_grad       gradient of state k, carried like the state
//                 emit(k, v), emitted(k)  adjoint k; slots [0, inputs) are the input's gradient
//                 operand_grad(k)         sum of W^T * adjoint over the maps that read operand k
//                 refeed(k, v)            operand k again, for the weight gradients
//                 pool(n, a, b)           this unit's share of two sums over norm n, once a step
//                 pooled(n)               those sums over the norm's size, as `Pooled`
//
// In either pass, `held` further slots after the states' take values from one stage to a later one.
//
// Backward reads its own step's tape and nothing else, so lengths, resets and direction are the
// loop's business alone. The loop rounds the tape to the type `Unit::Taped`; gates and values of
// any size go there through tape.h.
//
// Include a math header first. It defines RNNFUSE_INLINE, RNNFUSE_UNROLL, `Float16` and, for its
// value type, `abs`, `reciprocal`, `to_bits`, `from_bits`, `sigmoid` and `tanh`. The last two keep
// float32's precision near their limits. `quick_tanh` need not, and is for a value that yields no
// slope.
#pragma once

namespace rnnfuse {

// rnnfuse/cells/limits.py holds every cell to these, and to the rules that its tables must keep.
constexpr int kMaxStages = 32;
constexpr int kMaxInputs = 32;
constexpr int kMaxStates = 32;  // held values included
constexpr int kMaxOperands = 32;
constexpr int kMaxMaps = 48;
constexpr int kMaxNorms = 16;
constexpr int kMaxNormValues = 4;
constexpr int kMaxVectors = 96;
constexpr int kMaxAdjoints = 128;
constexpr int kMaxParameters = 48;  // tensors of one direction
constexpr double kNormEpsilon = 1e-5;

// One square block of a weight matrix. The maps of a matrix are its row blocks, in order.
struct Map {
  int matrix = 0;   // which of the cell's recurrent weight tensors
  int stage = 0;    // the stage that feeds it
  int operand = 0;  // what it multiplies
  int adjoint = 0;  // where backward emits the gradient of its result
  // With `proj_size` a side is only as wide as the output; the rest of the block is zero.
  bool narrow_operand = false;
  bool narrow_result = false;
};

// One block of a bias or gain tensor. Its gradient is the sum of an adjoint over all rows.
struct Vector {
  int tensor = 0;
  int adjoint = 0;
};

// Mean and variance over `values` slots of one row. Or the sum or the maximum of one slot, which
// comes as the `mean`; backward then pools plain sums.
struct Norm {
  enum Reduction { kMoments, kSum, kMax };
  int stage = 0;
  int values = 0;
  Reduction reduction = kMoments;
};

template <class V>
struct Moments {
  V mean;
  V scale;  // 1 / sqrt(variance + kNormEpsilon)
};

template <class V>
struct Pooled {
  V grad;
  V weighted;
};

struct Layout {
  int stages = 0;
  int inputs = 0;
  int states = 0;
  int operands = 0;
  int tape = 0;
  int adjoints = 0;
  int maps = 0;
  int vectors = 0;
  int norms = 0;
  int held = 0;
  int unprojected = 0;  // the last inputs, which follow the input matrix's operand in x as they are
  int initial[kMaxStates] = {};  // the default state, which a reset restores
  int taped[kMaxOperands] = {};  // see `tape_operand`; 0 for none, or else the slot plus 1
  Map map[kMaxMaps] = {};
  Vector vector[kMaxVectors] = {};
  Norm norm[kMaxNorms] = {};

  constexpr int matrices() const { return maps ? map[maps - 1].matrix + 1 : 0; }
  constexpr void add_map(Map added) { map[maps++] = added; }
  // Forward saves this operand just as it feeds it. A loop may then read it there for the weights'
  // gradients, and ignore its `refeed`.
  constexpr void tape_operand(int operand, int slot) { taped[operand] = slot + 1; }
  constexpr int taped_operand(int operand) const { return taped[operand] - 1; }
  constexpr void add_norm(Norm added) { norm[norms++] = added; }
  // A tensor of `blocks` vectors whose gradients are consecutive adjoints.
  constexpr void add_vectors(int tensor, int blocks, int first_adjoint) {
    for (int block = 0; block < blocks; ++block) {
      vector[vectors++] = {tensor, first_adjoint + block};
    }
  }
};

}  // namespace rnnfuse
