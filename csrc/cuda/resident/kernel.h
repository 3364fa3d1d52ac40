// The resident kernel: one launch runs a layer's whole sequence, in both directions, and its
// recurrent weights never leave the multiprocessors.
//
//   tiling.h              which thread owns which units and rows
//   worker.h              the time loop
//   forward.h backward.h  one step
//   product.h             weights and tensor cores
//   exchange.h            the block, cluster and grid tiers
//   rows.h norms.h        global memory; LayerNorm's sums
#pragma once

#include "cuda/resident/backward.h"
#include "cuda/resident/forward.h"

namespace rnnfuse::resident {

template <class Cell, class Storage>
struct ResidentArguments {
  Arguments<Cell, Storage> common;
  void* workspace;  // a grid's, zeroed for this launch
  Index first_job;  // a grid that cannot hold a group for every job is launched again
};

template <class Config>
RNNFUSE_INLINE void run(
    const ResidentArguments<typename Config::Cell, typename Config::Storage>& args) {
  using T = Tiling<Config>;
  typename T::Exchange exchange(args.workspace);
  const int index = args.first_job + ptx::block_index() / T::kBlocks;
  const int per_direction = ceil_div(args.common.batch, T::kRows);
  const int direction = index >= per_direction;
  const Job job{direction, (index - direction * per_direction) * T::kRows};
  if constexpr (T::kBackward) {
    Backward<T>(args.common, exchange, job).run();
  } else {
    Forward<T>(args.common, exchange, job).run();
  }
  exchange.close();
}

}  // namespace rnnfuse::resident
