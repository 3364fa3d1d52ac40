// A thread's walk through the rows of its sequences, and the tensors it reads and writes there.
//
// All sequences of a group start together and each stops at its own length, whichever way time
// runs. One that has stopped goes on computing nonsense in its own column, and touches no memory.
#pragma once

#include "cuda/resident/tiling.h"

namespace rnnfuse::resident {

// Values go from DRAM to L2 two steps before they are used, and to registers one step before.
constexpr int kLookahead = 2;

// What a group runs from start to end: kRows sequences in one direction.
struct Job {
  int direction, first_sequence;
};

// A row of the tensors, and whether the sequence has it.
struct Row {
  unsigned index = 0;
  bool live = false;
};

template <class T>
class Rows {
  using Args = typename T::Args;

 public:
  RNNFUSE_INLINE Rows(const Args& args, const Seat<T>& seat, Job job)
      : offsets_(ptx::global_address(args.offsets)),
        time_step_(args.reversed(job.direction) != T::kBackward ? -1 : 1) {
    auto length = [&](int sequence) { return sequence < args.batch ? args.length(sequence) : 0; };
    // Every warp of the group finds the same longest length.
    steps_ = length(job.first_sequence + seat.lane % T::kRows);
    for (int mask = 1; mask < T::kRows; mask *= 2) {
      int other = ptx::shuffle_xor(steps_, mask);
      steps_ = other > steps_ ? other : steps_;
    }
    row_step_ = ptx::pin<unsigned>(time_step_ * args.time_stride);

    RNNFUSE_UNROLL
    for (int r = 0; r < T::kOwned; ++r) {
      sequence_[r] = job.first_sequence + seat.quad(r) * kQuadRows + seat.t();
      left_[r] = seat.owner() && seat.real() ? length(sequence_[r]) : 0;
      int time = time_step_ < 0 ? left_[r] - 1 : 0;
      cursor_[r] = T::kPacked ? time : time * args.time_stride + sequence_[r] * args.batch_stride;
      RNNFUSE_UNROLL
      for (int ahead = 0; ahead <= kLookahead; ++ahead) look_up(r, ahead);
    }
  }

  RNNFUSE_INLINE int steps() const { return steps_; }
  RNNFUSE_INLINE int sequence(int r) const { return sequence_[r]; }
  RNNFUSE_INLINE int left(int r) const { return left_[r]; }  // with the step at hand

  RNNFUSE_INLINE Row operator()(int r, int ahead = 0) const {
    unsigned index = T::kPacked ? firsts_[r][ahead] + sequence_[r] : cursor_[r] + ahead * row_step_;
    return {index, left_[r] > ahead};
  }

  RNNFUSE_INLINE void fetch() {
    RNNFUSE_UNROLL
    for (int r = 0; r < T::kOwned; ++r) look_up(r, kLookahead + 1);
  }

  RNNFUSE_INLINE void advance() {
    RNNFUSE_UNROLL
    for (int r = 0; r < T::kOwned; ++r) {
      --left_[r];
      cursor_[r] += T::kPacked ? time_step_ : row_step_;
      RNNFUSE_UNROLL
      for (int ahead = 0; ahead <= kLookahead; ++ahead) firsts_[r][ahead] = firsts_[r][ahead + 1];
    }
  }

 private:
  RNNFUSE_INLINE void look_up(int r, int ahead) {
    if (!T::kPacked || left_[r] <= ahead) return;
    const unsigned time = cursor_[r] + ahead * time_step_;
    firsts_[r][ahead] = at<Index>(ptx::global_pointer(offsets_, time, sizeof(Index)));
  }

  unsigned long long offsets_;  // as a pointer, NVRTC 13.2 can lose track of its address space
  // The launcher checks that rows fit 32 bits. Their byte offsets take 64.
  int time_step_, steps_;
  unsigned row_step_;
  int sequence_[T::kOwned], left_[T::kOwned];
  unsigned cursor_[T::kOwned];                       // the row, or the time when packed
  unsigned firsts_[T::kOwned][kLookahead + 2] = {};  // of each time, when packed
};

// This thread's pair in each row of a tensor with kCount slots.
template <class T, int kCount>
class Column {
 public:
  using Storage = typename T::Storage;

  Column() = default;
  RNNFUSE_INLINE Column(const Storage* tensor, const Seat<T>& seat, Index row_stride, Index start)
      : origin_(ptx::pin(ptx::global_address(tensor) + (start + seat.unit()) * sizeof(Storage))),
        row_bytes_(row_stride * sizeof(Storage)),
        whole_(seat.whole()) {}

  // For a tensor that may be null, or narrower than the hidden width.
  RNNFUSE_INLINE void confine(const Storage* tensor, const Seat<T>& seat, int width) {
    inside_ = tensor && (width == T::kHidden || seat.unit() < width);
    if (width != T::kHidden) whole_ = seat.unit() + 1 < width;
  }

  RNNFUSE_INLINE void store(Row row, int slot, Pair value) const {
    Storage* to = address(row, slot);
    if (has(row)) T::Element::store(to, value, whole_);
  }

 protected:
  RNNFUSE_INLINE bool has(Row row) const { return row.live && inside_; }

  RNNFUSE_INLINE Storage* address(Row row, int slot) const {
    return &at<Storage>(ptx::global_pointer(origin_, row.index, row_bytes_)) + slot * T::kHidden;
  }

  unsigned long long origin_;
  unsigned row_bytes_;
  bool whole_, inside_ = true;
};

// A column that is read, a step ahead of its use. What the tensor lacks stays zero.
template <class T, int kCount>
class Stream : public Column<T, kCount> {
 public:
  using Column<T, kCount>::Column;

  RNNFUSE_INLINE Pair operator()(int r, int slot) const { return now_[r][slot].value(); }

  RNNFUSE_INLINE void load(const Rows<T>& rows, int ahead) {
    RNNFUSE_UNROLL
    for (int i = 0; i < T::kOwned * kCount; ++i) {
      int r = i / kCount, slot = i % kCount;
      auto* from = this->address(rows(r, ahead), slot);
      if (this->has(rows(r, ahead))) next_[r][slot].load(from, this->whole_);
    }
  }

  // The eight lanes of a row share a sector in each slot, so each asks for another slot.
  RNNFUSE_INLINE void prefetch(const Rows<T>& rows, const Seat<T>& seat) const {
    RNNFUSE_UNROLL
    for (int i = 0; i < T::kOwned * ceil_div(kCount, 8); ++i) {
      int r = i % T::kOwned, slot = clamp(i / T::kOwned * 8 + seat.g(), 0, kCount - 1);
      auto* from = this->address(rows(r, kLookahead), slot);
      if (this->has(rows(r, kLookahead))) ptx::prefetch_l2(from);
    }
  }

  RNNFUSE_INLINE void advance() {
    RNNFUSE_UNROLL
    for (int i = 0; i < T::kOwned * kCount; ++i) {
      now_[i / kCount][i % kCount] = next_[i / kCount][i % kCount];
    }
  }

 private:
  typename T::Element now_[T::kOwned][kCount], next_[T::kOwned][kCount];
};

}  // namespace rnnfuse::resident
