#include "cpu/schedule.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "cpu/memory.h"
#include "cpu/system.h"

namespace rnnfuse {
namespace {

constexpr Index kBlockRows = 96;
constexpr Index kChunkRows = 192;
constexpr Index kProducerChunkRows = 24;  // a worker is idle until its producer has the first chunk
constexpr Index kRowsThatRepayPacking = 24;
constexpr Index kRowsThatRepayWidening = 8;  // packing also widens 16-bit weights, once for all

// The cost model, in cycles. It only has to rank a handful of divisions of the work.
constexpr double kForkCycles = 25000;    // between a spinning thread and one that must be woken
constexpr double kBarrierCycles = 2200;  // with its data, between cores that share no cache
constexpr double kOwnCacheBytesPerCycle = 28;
constexpr double kSharedCacheBytesPerCycle = 20;
// Between cores that share a cache it is three times this, and between others a half.
constexpr double kExchangeBytesPerCycle = 0.6;

Index divide_up(Index a, Index b) { return (a + b - 1) / b; }

int computed_bytes(const Call& call) { return std::max(stored_bytes(call.dtype), 4); }

Index real_rows(const Call& call) {
  return call.lengths ? std::accumulate(call.lengths, call.lengths + call.batch, Index{0})
                      : call.rows;
}

double cycles(const Call& call, const Layout& cell, int vector_bytes, double steps, Division by) {
  const double element = computed_bytes(call);
  const Index lanes = vector_bytes / element;
  const double units = divide_up(divide_up(call.hidden, lanes), by.members) * lanes;
  const double rows = divide_up(call.batch, by.shards);
  const bool is_plain = call.matrices == Matrices::kPlain;
  const bool is_int8 = call.matrices == Matrices::kInt8;
  const double weight = is_int8 ? 1 : is_plain && !call.fused_dot ? element : 2;
  const double recurrent = units * cell.maps * call.output_width * weight;
  const double input = call.parameters[0][0] ? units * cell.inputs * call.input_size * weight : 0;
  const double multiplied_per_cycle =
      (is_plain || (is_int8 && call.fused_dot) ? 2 : 1) * std::min(vector_bytes, datapath_bytes());
  const bool is_cached = recurrent < 0.8 * own_cache_bytes();
  const double multiplying = rows * recurrent / multiplied_per_cycle;
  const double reading =
      recurrent / (is_cached ? kOwnCacheBytesPerCycle : kSharedCacheBytesPerCycle);

  double step = std::max(multiplying, reading);
  step += is_cached ? 0 : std::min(multiplying, reading) / 4;  // what does not overlap
  step += call.is_backward ? rows * (input + recurrent) / multiplied_per_cycle : 0;
  step += rows * units / lanes * 60;  // the gates
  if (by.members > 1) {
    // Members write parts of the output's and the tape's rows, and prefetch each other's parts.
    const double exchanged = call.is_backward ? (cell.adjoints + cell.operands) * 0.6
                                              : cell.operands + 1 + (call.tape ? cell.tape / 2 : 0);
    step += (cell.stages - 1) * kBarrierCycles +
            rows * exchanged * (call.hidden - units) * element / kExchangeBytesPerCycle;
  }
  const double input_cycles = rows * input / multiplied_per_cycle;
  double first_chunk = 0;
  if (by.producers) {
    const double handed = rows * units * cell.inputs * element / kExchangeBytesPerCycle;
    first_chunk =
        std::min(steps, std::max(kProducerChunkRows / rows, 1.0)) * std::min(step, input_cycles);
    step = std::max({step, input_cycles, handed}) + handed / 8;
  } else {
    step += input_cycles;
  }
  // Every shard reads the weights once; in backward it also has gradients of its own to add up.
  const double passes = call.is_backward && by.shards > 1 ? 4 : 1;
  const double once = passes * (recurrent + input) / kSharedCacheBytesPerCycle;
  const double fork = by.threads() > 1 ? kForkCycles : 0;
  return (steps * step + first_chunk + once) * (call.directions / by.groups) + fork;
}

// The costs are in the time that packed weights take to multiply one row.
Swaps cheapest_swaps(const Call& call, const Layout& cell, const Schedule& schedule,
                     Index shard_rows, Index lanes) {
  const double inputs = call.parameters[0][0] ? cell.inputs * call.input_size : 0;
  const double depth = inputs + cell.maps * call.output_width;
  const double bytes = depth * call.hidden * computed_bytes(call) * schedule.groups;
  const double paging_in = bytes > kLargestScratchKept ? 5 : 0;
  const double packing = (0.6 + paging_in) * lanes / schedule.shards;
  const auto waste = [&](Index rows, double mean_depth) {
    const double filled = std::max<double>(divide_up(rows, lanes) * lanes, 1.4 * lanes);
    return filled * (1.05 + 16 / mean_depth) - rows;
  };

  const double each = waste(schedule.block_rows, depth / (cell.inputs + cell.maps));
  if (call.steps * divide_up(shard_rows, schedule.block_rows) * each < packing) return Swaps::kAll;
  const Index rows = shard_rows * call.steps;
  const bool is_used_once =
      inputs > 0 && shard_rows == schedule.block_rows && rows <= schedule.chunk_rows;
  return is_used_once && waste(rows, call.input_size) < packing ? Swaps::kInput : Swaps::kNone;
}

std::vector<Sequence> list_sequences(const Call& call) {
  std::vector<Sequence> sequences(call.batch);
  Index length = call.steps, first_tape = 0;
  for (Index b = 0; b < call.batch; ++b) {
    if (call.lengths) length = call.lengths[b];
    while (call.batch_sizes && length > 0 && call.batch_sizes[length - 1] <= b) --length;
    sequences[b] = {b, length, first_tape};
    first_tape += length;
  }
  return sequences;
}

// Dealt like cards, longest first, so that every shard gets about the same number of steps.
std::vector<Sequence> deal(std::vector<Sequence> sequences, int shards) {
  std::stable_sort(sequences.begin(), sequences.end(),
                   [](const Sequence& a, const Sequence& b) { return a.length > b.length; });
  std::vector<Sequence> dealt;
  dealt.reserve(sequences.size());
  for (int shard = 0; shard < shards; ++shard) {
    for (size_t k = shard; k < sequences.size(); k += shards) dealt.push_back(sequences[k]);
  }
  return dealt;
}

}  // namespace

Range share(Index total, Index parts, Index index) {
  const Index size = total / parts, longer = total % parts;
  return {index * size + std::min(index, longer), size + (index < longer)};
}

Division cheapest_division(const Call& call, const Layout& cell, int vector_bytes, int threads) {
  const double steps = double(real_rows(call)) / std::max<Index>(call.batch, 1);
  const Index vectors = divide_up(call.hidden * computed_bytes(call), vector_bytes);
  Division best{1, 1, 1};
  double least = std::numeric_limits<double>::infinity();
  for (int groups = 1; groups <= std::min(call.directions, threads); ++groups) {
    for (int members = 1; members <= std::min<Index>(threads / groups, vectors); ++members) {
      const int most = std::clamp<Index>(call.batch, 1, threads / groups / members);
      const int producers = !call.is_backward && 2 * groups * members <= threads;
      for (const Division by : {Division{groups, 1, members}, Division{groups, most, members},
                                Division{groups, 1, members, producers}}) {
        const double cost = cycles(call, cell, vector_bytes, steps, by);
        if (cost < least) least = cost, best = by;
      }
    }
  }
  return best;
}

Plan::Plan(const Call& call, const Layout& cell, Division by, int vector_bytes)
    : sequences_(list_sequences(call)) {
  if (call.lengths || call.batch_sizes) sequences_ = deal(std::move(sequences_), by.shards);
  if (call.batch_sizes) {
    time_offsets_.resize(call.steps);
    for (Index t = 1; t < call.steps; ++t) {
      time_offsets_[t] = time_offsets_[t - 1] + call.batch_sizes[t - 1];
    }
  }
  if (call.is_backward) by.producers = 0;
  arrivals_ = std::vector<Arrivals>(3 * by.threads());

  const Index shard_rows = std::max<Index>(divide_up(call.batch, by.shards), 1);
  const bool is_16_bit = stored_bytes(call.dtype) == 2 && !call.wide_parameters;
  static_cast<Division&>(schedule_) = by;
  schedule_.block_rows = divide_up(shard_rows, divide_up(shard_rows, kBlockRows));
  const Index chunk_rows =
      by.producers ? std::max(kProducerChunkRows, schedule_.block_rows) : kChunkRows;
  schedule_.chunk_rows = std::min(chunk_rows, schedule_.block_rows * call.steps);
  const Index lanes = vector_bytes / computed_bytes(call);
  const Index repaying = is_16_bit ? kRowsThatRepayWidening : kRowsThatRepayPacking;
  schedule_.pack_weights = call.matrices == Matrices::kPlain && real_rows(call) > repaying;
  const bool may_swap = schedule_.pack_weights && !call.is_backward && stored_bytes(call.dtype) > 2;
  schedule_.swaps =
      may_swap ? cheapest_swaps(call, cell, schedule_, shard_rows, lanes) : Swaps::kNone;
  schedule_.pack_weights &= schedule_.swaps != Swaps::kAll;
  schedule_.sequences = sequences_.data();
  schedule_.time_offsets = call.batch_sizes ? time_offsets_.data() : nullptr;
  schedule_.group_arrivals = arrivals_.data();
  schedule_.shard_arrivals = arrivals_.data() + by.threads();
  schedule_.producer_arrivals = arrivals_.data() + 2 * by.threads();
}

}  // namespace rnnfuse
