// The backward time loop of one thread.
//
// Ownership is as in forward.h, but what a shard shares is the adjoints, and a thread's products
// give the gradients of its own units of each operand. Adjoints and operands pile up for a chunk of
// steps, each in rows of its own. Then, between two barriers, the chunk yields the input's gradient
// and a share of the parameters', while it is still in cache. The shards' shares are added last, in
// a fixed order.
#pragma once

#include "cpu/worker.h"

namespace rnnfuse {
inline namespace RNNFUSE_ISA {

template <class Stored, class Weight>
class Backward : public Worker<Stored, Weight> {
  using W = Worker<Stored, Weight>;
  using T = Wide<Stored>;
  using W::call, W::schedule, W::cell, W::frame, W::strips, W::first_unit, W::kL, W::owned;
  using W::direction;
  static constexpr bool kWidensWeights = !std::is_same_v<T, Weight>;

 public:
  Backward(const Call& call, const Schedule& schedule, char* workspace, int thread)
      : W(call, schedule, workspace, thread),
        wants_x_(call.grad_x[0].data != nullptr),
        wants_parameters_(call.grad_parameters[0][1] != nullptr),
        x_strips_(vectors_in<T>(W::input_depth)),
        own_x_strips_(share(x_strips_, schedule.members, W::member)) {
    const Index chunk = schedule.chunk_rows, most_x = divide_up(x_strips_, schedule.members);
    chunk_ = W::template take<Place>(chunk, schedule.threads(), thread);
    grad_x_ = W::take_private(chunk, most_x * kL);
    adjoints_ = W::take_shared(chunk, cell.adjoints * frame.whole);
    refed_ = {W::take_shared(cell.operands * frame.whole / kL, chunk * kL)};
    packed_x_ = {W::take_shared(x_strips_, chunk * kL)};
    for (int slot = 0; wants_x_ && slot < W::projected; ++slot) {
      input_weights_[slot] = W::take_weights(most_x, call.hidden, W::input_block(slot));
    }
    for (int m = 0; m < cell.maps; ++m) {
      maps_[m] = W::map_block(m);
      map_weights_[m] = W::take_weights(W::widest / kL, maps_[m].height, maps_[m]);
    }
    if (wants_parameters_) lay_out_shares();
  }

  void run() {
    W::for_each_block([&] { prepare(); }, [&] { run_block(); }, [&] { add_shares(); });
  }

 private:
  // This thread's rows of a block's gradient, summed over its shard's sequences.
  struct Share {
    Block block;
    Strips<T> operand;
    Rows<T> sums;        // in the workspace
    Index shard_stride;  // from there to the next shard's
  };

  void lay_out_shares() {
    const auto add = [&](const Block& block, Strips<T> operand) {
      const Rows<T> sums = W::take_private(W::widest, vectors_in<T>(block.depth) * kL);
      shares_[share_count_++] = {block, operand, sums, shard_stride(W::widest * sums.stride)};
    };
    for (int slot = 0; slot < W::projected; ++slot) add(W::input_block(slot), packed_x_);
    for (int m = 0; m < cell.maps; ++m) {
      add(maps_[m], refed_.from(cell.map[m].operand * frame.whole / kL));
    }
    if (W::pairs()) {
      const Index count = larger(x_strips_, frame.whole / kL);
      paired_operand_ = {W::take_private(count, pairs_in(schedule.chunk_rows) * kL)};
    }
    adjoint_sums_ = W::take_private(cell.adjoints, W::widest);
    for (int k = 0; k < cell.vectors; ++k) summed_[cell.vector[k].adjoint] = true;
  }

  Index shard_stride(Index count) const {
    return schedule.members * W::template padded_bytes<T>(count) / sizeof(T);
  }

  Rows<Weight> gradient(const Block& block) const {
    auto* tensor = static_cast<Weight*>(call.grad_parameters[direction][block.parameter]);
    return {tensor ? tensor + block.offset() + first_unit * block.depth : nullptr, block.depth};
  }

  // The first shard sums straight into the result where that has room for whole vectors.
  Rows<T> sums_of(const Share& share, int shard) const {
    if constexpr (!kWidensWeights) {
      if (shard == 0 && share.block.depth % kL == 0) return gradient(share.block);
    }
    return share.sums.from(0, (shard - W::shard) * share.shard_stride);
  }

  // Makes `to` some columns of a block. The shards of a group each pack a part of what they all
  // read.
  void pack_columns(Strips<T>& to, const Block& block, Range columns) {
    if constexpr (!kWidensWeights) {
      if (!schedule.pack_weights && block.depth % kL == 0) {
        to = Strips<T>::in_place(W::weights(block).from(0, columns.first));
        return;
      }
    }
    const Index depth = W::pairs(block) ? pairs_in(block.height) : block.height;
    const Range part = share(depth, schedule.shards, W::shard);
    if constexpr (W::kMayPair) {
      const auto pairs = [&, weights = W::weights(block).from(0, columns.first)](Index k) {
        return PairsAcross<Weight>::of(weights, part.first + k, block.height);
      };
      if (W::pairs(block)) return pack(to.from(0, part.first), pairs, part.size, columns.size);
    }
    const auto weights = W::weights(block).from(part.first, columns.first);
    pack(to.from(0, part.first), [&](Index row) { return weights[row]; }, part.size, columns.size);
  }

  Range own_x() const {
    const Index first = own_x_strips_.first * kL;
    return {first, larger(smaller(own_x_strips_.size * kL, W::input_depth - first), 0)};
  }

  void prepare() {
    for (int slot = 0; wants_x_ && slot < W::projected; ++slot) {
      pack_columns(input_weights_[slot], W::input_block(slot), own_x());
    }
    for (int m = 0; m < cell.maps; ++m) {
      pack_columns(map_weights_[m], maps_[m], {first_unit, owned(maps_[m].depth)});
    }
    if (wants_parameters_) fill(adjoint_sums_.data, T(0), cell.adjoints * adjoint_sums_.stride);
    shares_started_ = false;
    W::sync_group();
  }

  void run_block() {
    Index used = 0;
    for (Index step = W::block[0].length - 1; step >= 0; --step) {
      const Index rows = W::active(step);
      if (used + rows > schedule.chunk_rows) {
        finish_chunk(used);
        used = 0;
      }
      run_step(step, rows, used);
      used += rows;
    }
    if (used > 0) finish_chunk(used);
    if (!wants_x_) return;
    W::for_each_padding_row([&](Place place) {
      fill(grad_x(place) + own_x().first, Stored{}, own_x().size);
      for (int slot = W::projected; slot < cell.inputs; ++slot) {
        fill(grad_x(place) + W::unprojected_at(slot), Stored{}, owned(call.hidden));
      }
    });
  }

  void run_step(Index step, Index rows, Index first) {
    W::begin_step();
    W::reclaim_shared(adjoints_.from(first + rows),
                      smaller(rows, schedule.chunk_rows - first - rows), cell.adjoints);
    W::anticipate(step - 1, wants_parameters_ && W::projected);
    frame.adjoints = adjoints_.from(first, first_unit);
    frame.refed = refed_.from(strips.first, first);
    for (Index r = 0; r < rows; ++r) {
      chunk_[first + r] = W::place_of(r, step);
      frame.tape[r] = W::tape_for_stages(r, step);
      if (W::kWidens) W::copy_tape(frame.tape[r], W::tape(r, step));
      for (int k = 0; k < cell.states; ++k) {
        if (!W::has_sequence(k)) continue;
        add_row(W::state(r, k), W::sequence(k, chunk_[first + r]), owned(W::state_width(k)));
      }
    }
    for (int stage = cell.stages - 1;; --stage) {
      W::stage_table.backward[stage](frame, rows);
      if (stage == 0) break;
      W::sync_shard();
      run_products(stage - 1, rows, first);
      pool(stage - 1, rows);
    }
    for (Index r = 0; r < rows; ++r) {
      if (W::restarts(chunk_[first + r])) fill(frame.state[r], T(0), cell.states * frame.own);
    }
  }

  Rows<const T> adjoint(Index first_row, int slot) const {
    return adjoints_.from(first_row, slot * frame.whole);
  }

  void run_products(int stage, Index rows, Index first) {
    for (int m = 0; m < cell.maps; ++m) {
      if (cell.map[m].stage == stage) W::fetch_shared(adjoint(first, cell.map[m].adjoint), rows);
    }
    unsigned started = 0;
    for (int m = 0; m < cell.maps; ++m) {
      const Map& map = cell.map[m];
      if (map.stage != stage) continue;
      W::multiply_packed(frame.products.from(0, map.operand * frame.own),
                         adjoint(first, map.adjoint), map_weights_[m], maps_[m],
                         {rows, vectors_in<T>(owned(maps_[m].depth)), maps_[m].height},
                         started >> map.operand & 1, W::odd_step);
      started |= 1u << map.operand;
    }
  }

  void pool(int stage, Index rows) {
    for (int n = 0; n < cell.norms; ++n) {
      if (cell.norm[n].stage != stage) continue;
      const T size =
          cell.norm[n].reduction == Norm::kMoments ? cell.norm[n].values * call.hidden : 1;
      for (Index r = 0; r < rows; ++r) {
        for (int k = 0; k < 2; ++k) {
          const T sum = W::sum_summands(r, first_summand(n) + k, 1, [](auto v) { return v; });
          frame.statistics[r][2 * n + k] = sum / size;
        }
      }
    }
  }

  Stored* grad_x(Place place) const { return call.grad_x[direction].template row<Stored>(place); }

  void finish_chunk(Index rows) {
    if (wants_parameters_ && W::projected) {
      const Range ours = own_x();
      const auto x = [&](Index r) { return W::x(chunk_[r]) + ours.first; };
      pack(packed_x_.from(own_x_strips_.first), x, rows, ours.size);
    }
    W::sync_shard();
    if (wants_parameters_) accumulate_shares(rows);
    if (wants_x_) write_grad_x(rows);
    W::sync_shard();
  }

  void write_grad_x(Index rows) {
    for (int slot = 0; slot < W::projected; ++slot) {
      W::multiply_packed(grad_x_, adjoint(0, slot), input_weights_[slot], W::input_block(slot),
                         {rows, own_x_strips_.size, call.hidden}, slot > 0, false);
    }
    for (Index r = 0; r < rows; ++r) {
      Stored* const row = grad_x(chunk_[r]);
      copy(row + own_x().first, grad_x_[r], own_x().size);
      for (int slot = W::projected; slot < cell.inputs; ++slot) {
        copy(row + W::unprojected_at(slot), adjoint(r, slot).data + first_unit, owned(call.hidden));
      }
    }
  }

  // `same_operand` says that its operand was the previous share's too.
  void accumulate(const Share& share, Index rows, bool same_operand) {
    const auto ours = adjoint(0, share.block.adjoint).from(0, first_unit);
    const Rows<T> sums = sums_of(share, W::shard);
    const Shape shape{owned(share.block.height), vectors_in<T>(share.block.depth),
                      W::pairs() ? pairs_in(rows) : rows};
    if constexpr (W::kMayPair) {
      if (W::pairs()) {
        for (Index k = 0; k < shape.depth; ++k) {
          copy_padded(W::paired_[k], PairsAcross<T>::of(ours, k, rows), frame.own, frame.own);
        }
        for (Index v = 0; !same_operand && v < shape.strips; ++v) {
          for (Index k = 0; k < shape.depth; ++k) {
            const auto pairs = PairsAcross<T>::of({share.operand[v], kL}, k, rows);
            store(paired_operand_[v] + k * kL, load_first(pairs, kL));
          }
        }
        return multiply<T, BFloatDot>(sums, Left<T>::transposed(W::paired_), paired_operand_, shape,
                                      W::upcoming, shares_started_);
      }
    }
    multiply<T>(sums, Left<T>::transposed(ours), share.operand, shape, W::upcoming,
                shares_started_);
  }

  void accumulate_shares(Index rows) {
    for (int n = 0; n < share_count_; ++n) {
      const Share& previous = shares_[larger(n - 1, 0)];
      const bool same_operand = n > 0 && shares_[n].operand.data == previous.operand.data;
      accumulate(shares_[n], rows, same_operand);
    }
    shares_started_ = true;
    for (int slot = 0; slot < cell.adjoints; ++slot) {
      if (!summed_[slot]) continue;
      const auto ours = adjoint(0, slot).from(0, first_unit);
      for (Index k = 0; k < frame.own; k += kL) {
        Vec<T> sums[4] = {};
        Index r = 0;
        for (; r + 4 <= rows; r += 4) {
          for (int n = 0; n < 4; ++n) sums[n] += load(ours[r + n] + k);
        }
        for (; r < rows; ++r) sums[0] += load(ours[r] + k);
        T* total = adjoint_sums_[slot] + k;
        store(total, load(total) + ((sums[0] + sums[1]) + (sums[2] + sums[3])));
      }
    }
  }

  void add_shares() {
    if (!wants_parameters_) return;
    for (int n = 0; !shares_started_ && n < share_count_; ++n) {  // this shard had no step
      const Rows<T> sums = sums_of(shares_[n], W::shard);
      fill(sums.data, T(0), owned(shares_[n].block.height) * sums.stride);
    }
    W::sync_group();
    for (int n = 0; n < share_count_; ++n) {
      const Block& block = shares_[n].block;
      const Rows<T> first = sums_of(shares_[n], 0);
      const Range part = share(owned(block.height), schedule.shards, W::shard);
      for (Index row = part.first; row < part.first + part.size; ++row) {
        for (int shard = 1; shard < schedule.shards; ++shard) {
          add_row(first[row], sums_of(shares_[n], shard)[row], block.depth);
        }
        Weight* total = gradient(block)[row];
        if (static_cast<void*>(total) != first[row]) copy(total, first[row], block.depth);
      }
    }
    if (W::shard > 0) return;
    const Index size = cell.adjoints * adjoint_sums_.stride;
    for (int shard = 1; shard < schedule.shards; ++shard) {
      add_row(adjoint_sums_.data, adjoint_sums_.data + shard * shard_stride(size), size);
    }
    for (int k = 0; k < cell.vectors; ++k) {
      const Block block = W::vector_block(k);
      Weight* total = gradient(block).data;
      if (total) copy(total, adjoint_sums_[block.adjoint], owned(call.hidden));
    }
  }

  const bool wants_x_, wants_parameters_;
  const Index x_strips_;
  const Range own_x_strips_;

  Place* chunk_;  // of each row of the chunk
  Rows<T> adjoints_, grad_x_, adjoint_sums_{};
  Strips<T> refed_, packed_x_, paired_operand_{};
  union {  // so that a call of one step does not pay for initialising them all
    Strips<T> input_weights_[kMaxInputs];
  };
  union {
    Strips<T> map_weights_[kMaxMaps];
  };
  Block maps_[kMaxMaps];
  union {
    Share shares_[kMaxInputs + kMaxMaps];
  };
  int share_count_ = 0;
  bool summed_[kMaxAdjoints] = {};  // into the gradient of a vector
  bool shares_started_ = false;
};

}  // namespace RNNFUSE_ISA
}  // namespace rnnfuse
