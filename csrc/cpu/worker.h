// What the forward and backward time loops share: one thread's place in the schedule, its
// buffers, and the traffic between them and the caller's tensors.
#pragma once

#include "cpu/bfloat_product.h"
#include "cpu/schedule.h"
#include "cpu/stages.h"
// After the math that the cells use.
#include "cells/all.h"

namespace rnnfuse {
inline namespace RNNFUSE_ISA {

#define RNNFUSE_STAGE_TABLE(name) &kStageTable<Stored, cells::name>,
template <class Stored>
constexpr const StageTable<Wide<Stored>>* kStageTables[] = {RNNFUSE_EACH_CELL(RNNFUSE_STAGE_TABLE)};
#undef RNNFUSE_STAGE_TABLE

// A block of a weight matrix: the rows that give one input slot or one map.
struct Block {
  int parameter, index;  // which tensor, and which of its blocks
  Index height, depth;
  int adjoint;

  Index offset() const { return index * height * depth; }
};

// Per-step tensors are of type `Stored`, and parameters of type `Weight`.
template <class Stored, class Weight>
class Worker {
 public:
  Index workspace_bytes() const { return used_; }

 protected:
  using T = Wide<Stored>;
  static constexpr int kL = kLanes<T>;
  static constexpr bool kWidens = !std::is_same_v<T, Stored>;
  static constexpr bool kMayPair = kHasBFloatDot && std::is_same_v<Stored, BFloat16>;

  // Every thread lays out the same workspace. Without one, this only measures it.
  Worker(const Call& call, const Schedule& schedule, char* workspace, int thread)
      : call(call),
        schedule(schedule),
        stage_table(call.generated ? *reinterpret_cast<const StageTable<T>*>(call.generated)
                                   : *kStageTables<Stored>[call.cell]),
        cell(stage_table.cell),
        thread(thread),
        worker(thread % schedule.workers()),
        member(worker % schedule.members),
        shard(worker / schedule.members % schedule.shards),
        group(worker / schedule.members / schedule.shards),
        strips(share(vectors_in<T>(call.hidden), schedule.members, member)),
        first_unit(strips.first * kL),
        widest(divide_up(vectors_in<T>(call.hidden), schedule.members) * kL),
        projected(call.parameters[0][0] ? cell.inputs - cell.unprojected : 0),
        input_depth(call.input_size - (cell.inputs - projected) * call.hidden),
        shard_barrier_(schedule.shard_arrivals, schedule.members, thread),
        group_barrier_(schedule.group_arrivals, schedule.shards * schedule.members, thread),
        workspace_(workspace) {
    upcoming =
        PrefetchQueue(take<const void*>(PrefetchQueue::kCapacity, schedule.threads(), thread));
    const Index rows = schedule.block_rows;
    frame.own = strips.size * kL;
    frame.whole = vectors_in<T>(call.hidden) * kL;
    frame.vectors = vectors_ = take_private(1, cell.vectors * widest).data;
    frame.state = take_private(rows, (cell.states + cell.held) * widest);
    frame.dropout_mask = call.dropout_mask ? take_private(rows, widest) : Rows<T>{};
    frame.products = take_private(rows, larger(cell.maps, cell.operands) * widest);
    frame.statistics = take_private(rows, 2 * cell.norms);
    frame.tape = take<T*>(rows, schedule.threads(), thread);
    if (kWidens && call.tape) wide_tape_ = take_private(rows, cell.tape * frame.whole);
    summands_ = take_shared(2 * rows, first_summand(cell.norms) * frame.whole);
    if (pairs())
      paired_ = take_private(schedule.chunk_rows, larger(pairs_in(input_depth), call.hidden));
  }

  // Arrays are two lines apart, because a core also fetches the neighbour of a line that it misses.
  template <class U>
  static Index padded_bytes(Index count) {
    return divide_up(count * sizeof(U), 2 * kCacheLine) * 2 * kCacheLine;
  }
  // The index-th of `copies` arrays of `count` values.
  template <class U>
  U* take(Index count, Index copies, Index index) {
    const Index bytes = padded_bytes<U>(count);
    const Index offset = used_ + index * bytes;
    used_ += copies * bytes;
    return reinterpret_cast<U*>(reinterpret_cast<uintptr_t>(workspace_) + offset);
  }
  Rows<T> take_rows(Index rows, Index width, Index copies, Index index) {
    return {take<T>(rows * spread<T>(width), copies, index), spread<T>(width)};
  }
  Rows<T> take_private(Index rows, Index width) {
    return take_rows(rows, width, schedule.threads(), thread);
  }
  Rows<T> take_shared(Index rows, Index width) {
    return take_rows(rows, width, schedule.groups * schedule.shards, worker / schedule.members);
  }
  // Shared with the same member of the group's other shards.
  Strips<T> take_weights(Index count, Index depth, const Block& block) {
    const int members = schedule.members;
    if (pairs(block)) depth = pairs_in(depth);
    return {take_rows(count, depth * kL, schedule.groups * members, group * members + member)};
  }

  // Whether products are of pairs of bfloat16.
  bool pairs() const { return kMayPair && call.fused_dot && schedule.pack_weights; }
  // The gradients of a long memory would not survive rounding the state at every step, nor, with a
  // projection, rounding the state's own gradient.
  bool pairs(const Block& block) const {
    const bool exact =
        call.is_backward ? call.output_width < call.hidden : call.tape || call.recomputed;
    return pairs() && (block.parameter == 0 || !exact);
  }

  // `multiply`, by the packed weights of a block.
  void multiply_packed(Rows<T> c, Rows<const T> a, Strips<T> weights, const Block& block,
                       Shape shape, bool accumulate, bool from_the_end) {
    if constexpr (kMayPair) {
      if (pairs(block)) {
        const Index depth = pairs_in(shape.depth);
        for (Index r = 0; r < shape.rows; ++r) {
          copy_padded(paired_[r], PairsAlong<T>{a[r], shape.depth}, depth, depth);
        }
        return multiply<T, BFloatDot>(c, Rows<const T>(paired_), weights,
                                      {shape.rows, shape.strips, depth}, upcoming, accumulate,
                                      from_the_end);
      }
    }
    multiply<T>(c, a, weights, shape, upcoming, accumulate, from_the_end);
  }

  // Producers are numbered after the workers, and so make shards and groups of their own.
  bool is_producer() const { return thread != worker; }
  void sync_shard() { shard_barrier_.wait(); }
  void sync_group() { group_barrier_.wait(); }

  // How many of this thread's units lie within `width`.
  Index owned(Index width) const { return larger(smaller(width - first_unit, frame.own), 0); }
  Index state_width(int k) const { return k == 0 ? call.output_width : call.hidden; }

  Block input_block(int slot) const { return {0, slot, call.hidden, input_depth, slot}; }
  Block map_block(int m) const {
    const Map& map = cell.map[m];
    const Index height = map.narrow_result ? call.output_width : call.hidden;
    const Index depth = map.narrow_operand ? call.output_width : call.hidden;
    int earlier = 0;
    for (int other = 0; other < m; ++other) earlier += cell.map[other].matrix == map.matrix;
    return {1 + map.matrix, earlier, height, depth, map.adjoint};
  }
  Block vector_block(int k) const {
    const Vector& vector = cell.vector[k];
    int earlier = 0;
    for (int other = 0; other < k; ++other) earlier += cell.vector[other].tensor == vector.tensor;
    const int parameter = 1 + cell.matrices() + vector.tensor;
    return {parameter, earlier, call.hidden, 1, vector.adjoint};
  }
  Rows<const Weight> weights(const Block& block) const {
    const auto* matrix = static_cast<const Weight*>(call.parameters[direction][block.parameter]);
    return {matrix ? matrix + block.offset() : nullptr, block.depth};
  }

  // Runs `prepare`, then `run_block` on each block of this shard's sequences, then `finish`, for
  // each of the group's directions.
  template <class Prepare, class RunBlock, class Finish>
  void for_each_block(Prepare prepare, RunBlock run_block, Finish finish) {
    const Range ours = share(call.batch, schedule.shards, shard);
    for (direction = group; direction < call.directions; direction += schedule.groups) {
      if (direction != group) sync_group();  // the packed weights are about to be overwritten
      if (!is_producer()) load_vectors();
      prepare();
      for (Index first = 0; first < ours.size; first += schedule.block_rows) {
        block = schedule.sequences + ours.first + first;
        block_size = smaller(schedule.block_rows, ours.size - first);
        if (!is_producer()) load_state();
        run_block();
        if (!is_producer()) store_state();
      }
      finish();
    }
  }

  // How many of the block's sequences have this step. They come first.
  Index active(Index step) const {
    Index count = block_size;
    while (count > 0 && block[count - 1].length <= step) --count;
    return count;
  }

  Place place_at_time(const Sequence& sequence, Index t) const {
    if (schedule.time_offsets) return {schedule.time_offsets[t] + sequence.index, 0};
    return call.batch_first ? Place{sequence.index, t} : Place{t, sequence.index};
  }
  Place place_of(Index r, Index step) const {
    const bool reversed = call.reverse != (direction == 1);
    return place_at_time(block[r], reversed ? block[r].length - 1 - step : step);
  }
  template <class Visit>
  void for_each_padding_row(Visit visit) const {
    for (Index r = 0; call.lengths && r < block_size; ++r) {
      for (Index t = block[r].length; t < call.steps; ++t) visit(place_at_time(block[r], t));
    }
  }

  const Stored* x(Place place) const { return call.x.row<Stored>(place); }
  // Where in a row of x this thread's units of an input that is not projected are.
  Index unprojected_at(int slot) const {
    return input_depth + (slot - projected) * call.hidden + first_unit;
  }
  bool restarts(Place place) const {
    return call.restarts.data && call.restarts.row<bool>(place)[direction];
  }
  T* state(Index r, int k) const { return frame.state[r] + k * frame.own; }
  void restart(Index r) const {
    for (int k = 0; k < cell.states; ++k) fill(state(r, k), T(cell.initial[k]), frame.own);
  }
  bool has_sequence(int k) const { return call.sequences[k].data; }
  Stored* sequence(int k, Place place) const {
    return call.sequences[k].row<Stored>(place) + direction * state_width(k) + first_unit;
  }
  Stored* tape(Index r, Index step) const {
    const Index row = direction * call.rows + block[r].first_tape + step;
    return static_cast<Stored*>(call.tape) + row * cell.tape * frame.whole + first_unit;
  }
  // Where the stages find a step's tape: in place, or for 16 bits in a row that `copy_tape` fills
  // or empties.
  T* tape_for_stages(Index r, Index step) const {
    if (!call.tape) return nullptr;
    if constexpr (kWidens) {
      return wide_tape_[r];
    } else {
      return tape(r, step);
    }
  }
  template <class To, class From>
  void copy_tape(To* to, const From* from) const {
    for (int slot = 0; slot < cell.tape; ++slot) {
      copy(to + slot * frame.whole, from + slot * frame.whole, frame.own);
    }
  }

  // Shared rows alternate between two buffers. A member that writes one again has passed a
  // barrier of the step between, which the others reach only after their last read of it.
  void begin_step() {
    odd_step = !odd_step;
    first_shared_row = odd_step && schedule.members > 1 ? schedule.block_rows : 0;
    frame.summands = summands_.from(first_shared_row, first_unit);
  }

  // Queues what a step will touch of the caller's tensors and the tape.
  void anticipate(Index step, bool with_x) {
    upcoming.clear();
    for (Index r = 0, rows = step < 0 ? 0 : active(step); r < rows; ++r) {
      const Place place = place_of(r, step);
      if (has_sequence(0)) upcoming.add(sequence(0, place), owned(call.output_width));
      if (with_x) upcoming.add(x(place), input_depth);
      const bool alone = schedule.members == 1;
      for (int slot = 0; slot < (alone ? 1 : cell.tape); ++slot) {
        upcoming.add(tape(r, step) + slot * frame.whole, alone ? cell.tape * frame.own : frame.own);
      }
    }
  }

  // The first few of these rows, which another thread has written.
  static void fetch(Rows<const T> written, Index rows, Index width) {
    for (Index r = 0; r < smaller(rows, kTileRows); ++r) {
      for_each_line(written[r], width, [](const void* line) { __builtin_prefetch(line); });
    }
  }

  // After a barrier: the product would otherwise miss on the other members' lines one by one.
  void fetch_shared(Rows<const T> shared, Index rows) const {
    if (schedule.members > 1) fetch(shared, rows, frame.whole);
  }

  // Takes back this thread's lines of shared rows that the shard has finished reading. The stores
  // to them would otherwise wait for each line in turn.
  void reclaim_shared(Rows<const T> shared, Index rows, int slots) const {
    for (Index r = 0; schedule.members > 1 && r < smaller(rows, kTileRows); ++r) {
      for (int slot = 0; slot < slots; ++slot) {
        for_each_line(shared[r] + slot * frame.whole + first_unit, frame.own,
                      [](const void* line) { __builtin_prefetch(line, 1); });
      }
    }
  }

  // The sum of `term` over a row's summands, in `slots` slots from `first`.
  template <class Term>
  T sum_summands(Index r, int first, int slots, Term term) const {
    const Index body = call.hidden / kL * kL;
    Vec<T> total{};
    for (int slot = first; slot < first + slots; ++slot) {
      const T* values = summands_[first_shared_row + r] + slot * frame.whole;
      Vec<T> sum{};
      for (Index k = 0; k < body; k += kL) sum += term(load(values + k));
      if (body < call.hidden) sum += first_lanes(term(load(values + body)), call.hidden - body);
      total += sum;
    }
    return sum_lanes<T>(total);
  }

  // NaN if any is.
  T largest_summand(Index r, int slot) const {
    const T* values = summands_[first_shared_row + r] + slot * frame.whole;
    const auto greater = [](auto a, auto b) { return (a < b) | (b != b) ? b : a; };
    const Index body = call.hidden / kL * kL;
    Vec<T> lanes = broadcast(values[0]);
    for (Index k = 0; k < body; k += kL) lanes = greater(lanes, load(values + k));
    T largest = values[0];
    for (int lane = 0; lane < kL; ++lane) largest = greater(largest, T(lanes[lane]));
    for (Index k = body; k < call.hidden; ++k) largest = greater(largest, values[k]);
    return largest;
  }

  const Call& call;
  const Schedule& schedule;
  const StageTable<T>& stage_table;
  const Layout& cell;
  const int thread, worker, member, shard, group;  // a producer has its worker's last four
  const Range strips;                              // this thread's units, in vectors
  const Index first_unit;
  const Index widest;       // the most units that any member has
  const int projected;      // how many of the inputs come through the input matrix
  const Index input_depth;  // how much of x goes into that

  Frame<T> frame{};
  Rows<T> paired_{};  // a product's left operand
  PrefetchQueue upcoming{nullptr};
  int direction = 0;
  const Sequence* block = nullptr;
  Index block_size = 0;
  bool odd_step = false;
  Index first_shared_row = 0;

 private:
  void load_vectors() {
    for (int k = 0; k < cell.vectors; ++k) {
      const Weight* from = weights(vector_block(k)).data;
      T* to = vectors_ + k * frame.own;
      from ? copy_padded(to, from + first_unit, owned(call.hidden), frame.own)
           : fill(to, T(0), frame.own);
    }
  }

  Index state_offset(Index r, int k) const {
    return (direction * call.batch + block[r].index) * state_width(k) + first_unit;
  }

  void load_state() {
    for (Index r = 0; r < block_size; ++r) {
      for (int k = 0; k < cell.states; ++k) {
        const T* from = static_cast<const T*>(call.state_in[k]);
        from ? copy_padded(state(r, k), from + state_offset(r, k), owned(state_width(k)), frame.own)
             : fill(state(r, k), T(call.is_backward ? 0 : cell.initial[k]), frame.own);
      }
      if (!call.dropout_mask) continue;
      const T* from = static_cast<const T*>(call.dropout_mask) + state_offset(r, 0);
      copy_padded(frame.dropout_mask[r], from, owned(call.output_width), frame.own);
    }
  }

  void store_state() {
    for (Index r = 0; r < block_size; ++r) {
      for (int k = 0; k < cell.states; ++k) {
        T* to = static_cast<T*>(call.state_out[k]) + state_offset(r, k);
        copy(to, state(r, k), owned(state_width(k)));
      }
    }
  }

  Barrier shard_barrier_, group_barrier_;
  char* workspace_;
  Index used_ = 0;
  T* vectors_;
  Rows<T> summands_, wide_tape_{};
};

}  // namespace RNNFUSE_ISA
}  // namespace rnnfuse
