// The forward time loop of one thread.
//
// The thread owns some units of some sequences (see schedule.h): their state, their columns of
// every product, and their part of the output and the tape. Only what a stage feeds or observes is
// shared with its shard, and one barrier after that stage makes it complete. The input product runs
// a chunk of steps at a time, so its result never leaves the cache.
#pragma once

#include "cpu/quantised.h"
#include "cpu/worker.h"

namespace rnnfuse {
inline namespace RNNFUSE_ISA {

template <class Stored, class Weight>
class Forward : public Worker<Stored, Weight> {
  using W = Worker<Stored, Weight>;
  using T = Wide<Stored>;
  using W::call, W::schedule, W::cell, W::frame, W::strips, W::first_unit, W::kL, W::owned;

 public:
  Forward(const Call& call, const Schedule& schedule, char* workspace, int thread)
      : W(call, schedule, workspace, thread),
        producer_barrier_(schedule.producer_arrivals, 1 + schedule.producers,
                          (1 + schedule.producers) * W::worker + W::is_producer()) {
    const Index packed = schedule.pack_weights ? W::widest / kL : 0;
    gathered_ = W::take_private(schedule.chunk_rows, W::input_depth);
    inputs_ = W::take_rows(input_rows(), cell.inputs * W::widest, schedule.workers(), W::worker);
    operands_ = W::take_shared(2 * schedule.block_rows, cell.operands * frame.whole);
    const Index packed_inputs = packs(W::input_block(0)) ? W::projected * packed : 0;
    input_ = {0, W::projected, W::input_block(0),
              W::take_weights(packed_inputs, W::input_depth, W::input_block(0))};
    frame.input_slot = W::projected ? slot_width(input_) : frame.own;
    if (is_quantised()) {
      const Index depth = larger(W::input_depth, call.hidden);
      quantised_ = {call.fused_dot, take_chunk<int32_t>(QuantisedProduct::scratch_width(depth)),
                    take_chunk<float>(depth)};
    }
    if (schedule.swaps != Swaps::kNone) {
      const Index count = vectors_in<T>(schedule.chunk_rows);
      swapped_ = {W::take_private(count, larger(W::input_depth, call.hidden) * kL)};
      swapped_result_ = W::take_private(kSwappedColumns, count * kL);
    }
    // Neighbouring maps of one operand make one product.
    for (int m = 0; m < cell.maps; ++m) {
      const Map& map = cell.map[m];
      const Map& previous = cell.map[larger(m - 1, 0)];
      const bool together = schedule.pack_weights || map.matrix == previous.matrix;
      const bool joins = m > 0 && together && !map.narrow_result && map.stage == previous.stage &&
                         map.operand == previous.operand;
      if (!joins) products_[product_count_++] = {m, 0, W::map_block(m), {}};
      Matmul& product = products_[product_count_ - 1];
      product_at_[m] = product.first * frame.own + product.slots++ * slot_width(product);
    }
    for (int p = 0; p < product_count_; ++p) {
      const Block& block = products_[p].block;
      products_[p].weights = W::take_weights(products_[p].slots * packed, block.depth, block);
    }
  }

  void run() {
    frame.product_at = product_at_;
    W::for_each_block([&] { prepare(); }, [&] { run_block(); }, [] {});
  }

 private:
  // This thread's units of consecutive input slots or maps, as one matrix.
  struct Matmul {
    int first, slots;
    Block block;  // of the first
    Strips<T> weights;
  };

  // A chunk of private rows, of another type than the kernel's.
  template <class U>
  Rows<U> take_chunk(Index width) {
    const Index stride = spread<U>(width);
    return {W::template take<U>(schedule.chunk_rows * stride, schedule.threads(), W::thread),
            stride};
  }

  Index input_rows() const { return (1 + schedule.producers) * schedule.chunk_rows; }
  bool prepares_inputs() const { return W::is_producer() || !schedule.producers; }

  bool is_quantised() const {
    return std::is_same_v<T, float> && call.matrices != Matrices::kPlain;
  }

  bool packs(const Block& block) const {
    return schedule.pack_weights && (block.parameter > 0 || schedule.swaps == Swaps::kNone);
  }

  Index slot_width(const Matmul& product) const {
    return packs(product.block) ? owned(product.block.height) : frame.own;
  }

  // The shards of a group each pack a part of what they all read.
  template <class BlockOf>
  void pack_product(const Matmul& product, BlockOf block_of) {
    const Index units = slot_width(product), columns = product.slots * units;
    const Range part = share(vectors_in<T>(columns), schedule.shards, W::shard);
    Rows<const Weight> slots[kMaxMaps];
    for (int n = 0; n < product.slots; ++n) slots[n] = W::weights(block_of(product.first + n));
    const auto column = [&](Index k) {
      k += part.first * kL;
      return slots[k / units][first_unit + k % units];
    };
    const Strips<T> to = product.weights.from(part.first);
    const Index depth = product.block.depth,
                count = smaller(part.size * kL, columns - part.first * kL);
    if constexpr (W::kMayPair) {
      const auto pairs = [&](Index k) { return PairsAlong<Weight>{column(k), depth}; };
      if (W::pairs(product.block)) return pack_transposed(to, pairs, pairs_in(depth), count);
    }
    pack_transposed(to, column, depth, count);
  }

  void prepare() {
    // No product writes the very last spare lanes, and the tape must be the same in every run.
    if (owned(call.output_width) < frame.own) {
      for (Index r = 0; prepares_inputs() && W::direction == W::group && r < input_rows(); ++r) {
        fill(inputs_[r] + (cell.inputs - 1) * frame.input_slot, T(0), frame.own);
      }
      fill(frame.products.data, T(0), schedule.block_rows * frame.products.stride);
    }
    if (!schedule.pack_weights) return;
    if (prepares_inputs() && W::projected && packs(input_.block)) {
      pack_product(input_, [&](int slot) { return W::input_block(slot); });
    }
    for (int p = 0; !W::is_producer() && p < product_count_; ++p) {
      pack_product(products_[p], [&](int m) { return W::map_block(m); });
    }
    W::sync_group();
  }

  // c = a * weights^T. `same_operand` says that `a` was the previous product's too.
  void apply(Rows<T> c, Rows<const T> a, Index rows, const Matmul& product,
             bool same_operand = false) {
    const Block& block = product.block;
    const Index units = owned(block.height);
    if constexpr (std::is_same_v<T, float>) {
      if (is_quantised()) {
        const Matrices stored = block.parameter == 0 ? call.input_matrix : call.matrices;
        const void* matrix = call.parameters[W::direction][block.parameter];
        quantised_.set_operands(a, rows, block.depth, matrix, stored, same_operand);
        return apply_quantised(c, product);
      }
    }
    if (packs(block)) {
      const Shape shape{rows, vectors_in<T>(product.slots * units), block.depth};
      return W::multiply_packed(c, a, product.weights, block, shape, false, W::odd_step);
    }
    for (int n = 0; n < product.slots; ++n) {
      const auto weights = W::weights(block).from(n * block.height + first_unit);
      if constexpr (!W::kWidens) {
        if (schedule.swaps != Swaps::kNone && rows >= kFewestSwappedRows) {
          multiply_swapped(c.from(0, n * frame.own), a, weights, rows, units, block.depth, swapped_,
                           swapped_result_, W::upcoming);
          continue;
        }
      }
      multiply_unpacked(c.from(0, n * frame.own), a, weights, rows, units, block.depth);
    }
  }

  // A thread's strips of the blocks are neighbours only if it has them all.
  void apply_quantised(Rows<T> c, const Matmul& product) {
    const Block& block = product.block;
    const int runs = schedule.members == 1 ? 1 : product.slots;
    const Index count = vectors_in<T>(owned(block.height)) * (runs == 1 ? product.slots : 1);
    for (int k = 0; k < runs; ++k) {
      const int n = W::odd_step ? runs - 1 - k : k;
      const Index first = (block.index + n) * vectors_in<T>(block.height) + strips.first;
      quantised_.run(c.from(0, n * frame.own), {first, count}, W::upcoming, W::odd_step);
    }
  }

  // The step after as many as a chunk holds.
  Index end_of_chunk(Index step) const {
    for (Index rows = 0; step < W::block[0].length; ++step) {
      if ((rows += W::active(step)) > schedule.chunk_rows) break;
    }
    return step;
  }

  // Visits the x of these steps, and returns the number of rows.
  template <class Visit>
  Index for_each_x(Index step, Index end, Visit visit) {
    Index rows = 0;
    for (; step < end; ++step) {
      for (Index r = 0, active = W::active(step); r < active; ++r) {
        visit(rows++, W::x(W::place_of(r, step)));
      }
    }
    return rows;
  }

  void prepare_inputs(Rows<T> inputs, Index step, Index end) {
    if (W::projected) {
      const Index rows = for_each_x(
          step, end, [&](Index row, const Stored* x) { copy(gathered_[row], x, W::input_depth); });
      apply(inputs, gathered_, rows, input_);
      if (W::projected == cell.inputs) return;
    }
    // In order, since each slot's spare lanes may lie in the next.
    for_each_x(step, end, [&](Index row, const Stored* x) {
      for (int slot = W::projected; slot < cell.inputs; ++slot) {
        copy_padded(inputs[row] + slot * frame.input_slot, x + W::unprojected_at(slot),
                    owned(call.hidden), frame.own);
      }
    });
  }

  // A producer fills two buffers in turn, and waits for its worker after each. So it fills one
  // again only after the barrier to which the worker comes from its last step on that buffer.
  void run_block() {
    for (Index step = 0, end; step < W::block[0].length; step = end) {
      end = end_of_chunk(step);
      frame.inputs = inputs_.from(first_input_row_);
      if (prepares_inputs()) prepare_inputs(frame.inputs, step, end);
      producer_barrier_.wait();
      if (schedule.producers) first_input_row_ = schedule.chunk_rows - first_input_row_;
      for (; !W::is_producer() && step < end; ++step) {
        const Index rows = W::active(step);
        if (schedule.producers && step + 1 < end) {
          W::fetch(frame.inputs.from(rows), rows, cell.inputs * frame.input_slot);
        }
        run_step(step, rows);
        frame.inputs = frame.inputs.from(rows);
      }
    }
    if (W::is_producer()) return;
    for (int k = 0; k < cell.states && W::has_sequence(k); ++k) {
      W::for_each_padding_row(
          [&](Place place) { fill(W::sequence(k, place), Stored{}, owned(W::state_width(k))); });
    }
  }

  void run_step(Index step, Index rows) {
    W::begin_step();
    if (call.tape) W::anticipate(step + 1, false);
    frame.operands = operands_.from(W::first_shared_row, first_unit);
    for (Index r = 0; r < rows; ++r) frame.tape[r] = W::tape_for_stages(r, step);
    for (Index r = 0; call.restarts.data && r < rows; ++r) {
      if (W::restarts(W::place_of(r, step))) W::restart(r);
    }
    for (int stage = 0;; ++stage) {
      W::stage_table.forward[stage](frame, rows);
      if (stage == cell.stages - 1) break;
      W::sync_shard();
      run_products(stage, rows);
      take_moments(stage, rows);
      if (stage > 0) continue;
      const Index next_shared_row = schedule.block_rows - W::first_shared_row;
      W::reclaim_shared(operands_.from(next_shared_row), rows, cell.operands);
    }
    for (Index r = 0; W::kWidens && call.tape && r < rows; ++r) {
      W::copy_tape(W::tape(r, step), frame.tape[r]);
    }
    for (int k = 0; k < cell.states && W::has_sequence(k); ++k) {
      for (Index r = 0; r < rows; ++r) {
        copy(W::sequence(k, W::place_of(r, step)), W::state(r, k), owned(W::state_width(k)));
      }
    }
  }

  Rows<T> operand(const Map& map) const {
    return operands_.from(W::first_shared_row, map.operand * frame.whole);
  }

  void run_products(int stage, Index rows) {
    for (int p = 0; p < product_count_; ++p) {
      const Map& map = cell.map[products_[p].first];
      if (map.stage == stage) W::fetch_shared(operand(map), rows);
    }
    for (int p = 0, latest = -1; p < product_count_; ++p) {
      const Matmul& product = products_[W::odd_step ? product_count_ - 1 - p : p];
      const Map& map = cell.map[product.first];
      if (map.stage != stage) continue;
      apply(frame.products.from(0, product.first * frame.own), operand(map), rows, product,
            map.operand == latest);
      latest = map.operand;
    }
  }

  // Every member takes them for itself, in two passes, which is cheaper than a second barrier.
  void take_moments(int stage, Index rows) {
    for (int n = 0; n < cell.norms; ++n) {
      if (cell.norm[n].stage != stage) continue;
      const int first = first_summand(n), slots = cell.norm[n].values;
      const Norm::Reduction reduction = cell.norm[n].reduction;
      const T size = slots * call.hidden;
      for (Index r = 0; r < rows; ++r) {
        const T total = reduction == Norm::kMax
                            ? W::largest_summand(r, first)
                            : W::sum_summands(r, first, slots, [](auto v) { return v; });
        if (reduction != Norm::kMoments) {
          frame.statistics[r][2 * n] = total;
          continue;
        }
        const T mean = total / size;
        const auto square = [mean](auto v) { return (v - mean) * (v - mean); };
        const T variance = W::sum_summands(r, first, slots, square) / size;
        frame.statistics[r][2 * n] = mean;
        frame.statistics[r][2 * n + 1] = 1 / __builtin_sqrt(variance + kNormEpsilon);
      }
    }
  }

  Barrier producer_barrier_;
  Index first_input_row_ = 0;
  Rows<T> gathered_, inputs_, operands_, swapped_result_{};
  Strips<T> swapped_{};
  Matmul input_;
  union {  // so that a call of one step does not pay for initialising them all
    Matmul products_[kMaxMaps];
  };
  Index product_at_[kMaxMaps];
  QuantisedProduct quantised_;
  int product_count_ = 0;
};

}  // namespace RNNFUSE_ISA
}  // namespace rnnfuse
