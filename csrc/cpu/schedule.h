// Which thread does what.
//
// Threads can divide a call in three ways, each inside the one before:
//
//   by direction     a *group* of threads runs one direction at a time
//   by batch         a group's *shards* each take some of the sequences, and never wait for each
//                    other inside the time loop
//   by hidden unit   a shard's *members* each keep a slice of the weights in their own cache, and
//                    synchronise once for each matrix product
//
// A large batch gets shards of one thread, and a batch of one gets a single shard.
//
// In the forward pass each of these workers may have a *producer* thread, which computes the input
// product of the next chunk of steps meanwhile. The two synchronise once for each chunk.
#pragma once

#include <vector>

#include "cpu/barrier.h"
#include "cpu/call.h"

namespace rnnfuse {

struct Range {
  Index first, size;
};

// The index-th of `parts` nearly equal shares of [0, total); the longer ones come first.
Range share(Index total, Index parts, Index index);

struct Division {
  int groups, shards, members;  // shards in a group, members in a shard
  int producers = 0;            // for each worker: 0 or 1

  __attribute__((always_inline)) int workers() const { return groups * shards * members; }
  __attribute__((always_inline)) int threads() const { return workers() * (1 + producers); }
};

// The division among at most `threads` that a cost model expects to finish first.
Division cheapest_division(const Call& call, const Layout& cell, int vector_bytes, int threads);

struct Sequence {
  Index index;       // in the batch
  Index length;      // in steps
  Index first_tape;  // the tape holds real steps only, one sequence after another
};

// Which matrices a forward pass reads in place, through `multiply_swapped`.
enum class Swaps { kNone, kInput, kAll };

// Plain data, because the kernels may instantiate no template that baseline code also uses: the
// linker would be free to keep a copy with instructions that this processor lacks.
struct Schedule : Division {
  Index block_rows;   // a shard steps through this many sequences together
  Index chunk_rows;   // rows, over several steps, that share the products outside the loop
  bool pack_weights;  // false if they come packed, or too few rows would repay it
  Swaps swaps;
  const Sequence* sequences;  // each shard's `share` of the batch in turn, longest first
  const Index* time_offsets;  // of packed rows, or null
  Arrivals* group_arrivals;   // one for each thread
  Arrivals* shard_arrivals;
  Arrivals* producer_arrivals;
};

// Owns what a `Schedule` points to.
class Plan {
 public:
  Plan(const Call& call, const Layout& cell, Division by, int vector_bytes);
  const Schedule& schedule() const { return schedule_; }

 private:
  Schedule schedule_;
  std::vector<Sequence> sequences_;
  std::vector<Index> time_offsets_;
  std::vector<Arrivals> arrivals_;
};

}  // namespace rnnfuse
