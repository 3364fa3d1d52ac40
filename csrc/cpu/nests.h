// What the loop-nest kernels that rnnfuse.scan generates are written in.
//
// A task is one tile: some members of the last parallel axis, at one place on the others. A thread
// takes its tasks through all of time, one after another, and never waits for another thread. It
// copies a tile of each tensor into its own memory, so every loop there has constant bounds.
// A tile that reaches past the end of its axis repeats its last member, with a gradient of zero.
#pragma once

#include "cpu/functions.h"
// clang-format off: this builds on the above
#include "cells/functions.h"
// clang-format on
#include "cpu/matrix.h"
#include "cpu/nest_call.h"

#define RNNFUSE_NO_UNROLL _Pragma("GCC unroll 1")

namespace rnnfuse::nests {

constexpr Index kStepsAhead = 4;

template <int kAxes>
struct Task {
  Index number, end, size, tiles;
  Index whole;         // the size of the tile's axis
  Index first, count;  // of the members that this tile has there
  Index at[kAxes];     // on the other axes
  const Call& call;

  Task(const Call& call, int thread, Index size)
      : size(size), whole(call.sizes[kAxes - 1]), call(call) {
    tiles = divide_up(whole, size);
    const Index groups = call.tasks / call.group;
    number = groups * thread / call.threads * call.group;
    end = groups * (thread + 1) / call.threads * call.group;
    locate();
  }
  explicit operator bool() const { return number < end; }
  void operator++() { ++number, locate(); }

  void locate() {
    first = number % tiles * size, count = smaller(size, whole - first);
    Index rest = number / tiles;
    for (int axis = kAxes - 2; axis >= 0; --axis) {
      at[axis] = rest % call.sizes[axis], rest /= call.sizes[axis];
    }
  }
};

// Compiles a loop nest as a function of its own.
template <class Nest>
__attribute__((noinline)) void apart(Nest nest) {
  nest();
}

// kCount lanes, kStride apart. With a stride of 0, one value fills them all.
template <int kCount, Index kStride, class T>
RNNFUSE_INLINE Vec<T> read(const T* from) {
  if constexpr (kStride == 0 || kCount == 1) return broadcast(*from);
  if constexpr (kStride == 1) return load_first(from, kCount);
  Vec<T> value{};
  RNNFUSE_UNROLL
  for (int lane = 0; lane < kCount; ++lane) value[lane] = from[lane * kStride];
  return value;
}

template <int kCount, Index kStride, class T>
RNNFUSE_INLINE void write(T* to, Vec<T> value) {
  if constexpr (kStride == 1 && kCount == kLanes<T>) {
    store(to, value);
#if defined(__AVX512F__)
  } else if constexpr (kStride == 1 && (kCount & (kCount - 1)) != 0 && sizeof(T) == 4) {
    __builtin_ia32_storeups512_mask(to, value, (1 << kCount) - 1);
#endif
  } else if constexpr (kStride == 1 && kCount > 2) {
    __builtin_memcpy(to, &value, kCount * sizeof(T));
  } else {
    RNNFUSE_UNROLL
    for (int lane = 0; lane < kCount; ++lane) to[lane * kStride] = value[lane];
  }
}

template <int kCount, Index kStride, class T>
RNNFUSE_INLINE void add_to(T* to, Vec<T> value) {
  write<kCount, kStride>(to, read<kCount, kStride>(to) + value);
}

// Of scalars. Both are computed first, or the compiler would branch on data, and mispredict.
template <class T>
RNNFUSE_INLINE T blend(bool condition, T then, T otherwise) {
  asm("" : RNNFUSE_IN_REGISTER(then), RNNFUSE_IN_REGISTER(otherwise));
  return condition ? then : otherwise;
}

// Reductions.

struct Sum {
  static constexpr double kStart = 0;
  template <class V>
  static RNNFUSE_INLINE V of(V a, V b) {
    return a + b;
  }
};

// NaN in either is NaN.
struct Max {
  static constexpr double kStart = -__builtin_inf();
  template <class V>
  static RNNFUSE_INLINE V of(V a, V b) {
    return b != b ? b : b > a ? b : a;
  }
};

template <class Combine, class V, int kCount>
RNNFUSE_INLINE void start(V (&sums)[kCount]) {
  RNNFUSE_UNROLL
  for (int k = 0; k < kCount; ++k) sums[k] = broadcast(Scalar<V>(Combine::kStart));
}

// The first `count` lanes, and then what leaves the reduction as it is.
template <class Combine, class V>
RNNFUSE_INLINE V padded(V value, int count) {
  return first_lanes(V{} + 1, count) != 0 ? value : broadcast(Scalar<V>(Combine::kStart));
}

// Lane k of the result combines the lanes of sums[k]. The vectors are reduced together, by halving
// their number with each exchange.
template <class Combine, class T, int kSpan = kLanes<T> / 2, int kCount>
RNNFUSE_INLINE Vec<T> across_lanes(Vec<T> (&sums)[kCount]) {
  RNNFUSE_UNROLL
  for (int k = 0; k < smaller(kSpan, kCount); ++k) {
    Vec<T> other = sums[k + kSpan < kCount ? k + kSpan : k];
    butterfly<kSpan>(sums[k], other, std::make_integer_sequence<int, kLanes<T>>());
    sums[k] = Combine::of(sums[k], other);
  }
  if constexpr (kSpan == 1) {
    return sums[0];
  } else {
    Vec<T> rest[smaller(kSpan, kCount)];
    RNNFUSE_UNROLL
    for (int k = 0; k < smaller(kSpan, kCount); ++k) rest[k] = sums[k];
    return across_lanes<Combine, T, kSpan / 2>(rest);
  }
}

// Integers. They wrap around, as PyTorch's do. What PyTorch would raise for sets `failed`.

RNNFUSE_INLINE Index int_add(Index a, Index b) { return Index(uint64_t(a) + uint64_t(b)); }
RNNFUSE_INLINE Index int_sub(Index a, Index b) { return Index(uint64_t(a) - uint64_t(b)); }
RNNFUSE_INLINE Index int_mul(Index a, Index b) { return Index(uint64_t(a) * uint64_t(b)); }
RNNFUSE_INLINE Index int_min(Index a, Index b) { return smaller(a, b); }
RNNFUSE_INLINE Index int_max(Index a, Index b) { return larger(a, b); }
RNNFUSE_INLINE Index int_where(Index condition, Index a, Index b) { return condition ? a : b; }

// Into the range of a narrower type.
RNNFUSE_INLINE Index int_wrap(Index value, Index least, Index most) {
  return (int_sub(value, least) & (most - least)) + least;
}

RNNFUSE_INLINE Index int_floor_divide(Index a, Index b, bool& failed) {
  if (b == 0) return failed = true, 0;
  if (b == -1) return int_sub(0, a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

RNNFUSE_INLINE Index int_remainder(Index a, Index b, bool& failed) {
  return int_sub(a, int_mul(int_floor_divide(a, b, failed), b));
}

RNNFUSE_INLINE Index in_range(Index index, Index size, bool& failed) {
  return uint64_t(index) < uint64_t(size) ? index : (failed = true, 0);
}

template <class V>
RNNFUSE_INLINE Index to_int(V value) {
  return __builtin_fabs(value[0]) < 0x1p63 ? Index(value[0]) : INT64_MIN;
}

// A thread's own memory.

template <Index kCount, class T>
RNNFUSE_INLINE void copy_all(T* __restrict to, const T* __restrict from) {
  if constexpr (std::is_floating_point_v<T> && kCount % kLanes<T> == 0 && kCount <= 4096) {
    for (Index k = 0; k < kCount; k += kLanes<T>) store(to + k, load(from + k));
  } else {
    __builtin_memcpy(to, from, kCount * sizeof(T));
  }
}

template <Index kCount, class T>
RNNFUSE_INLINE void clear(T* to) {
  for (Index k = 0; k + kLanes<T> <= kCount; k += kLanes<T>) store(to + k, Vec<T>{});
  for (Index k = kCount / kLanes<T> * kLanes<T>; k < kCount; ++k) to[k] = 0;
}

template <Index kCount, class T>
RNNFUSE_INLINE void save(const T* own, char* to) {
  __builtin_memcpy(to, own, kCount * sizeof(T));
}

template <Index kCount, class T>
RNNFUSE_INLINE void restore(T* own, const char* from) {
  __builtin_memcpy(own, from, kCount * sizeof(T));
}

// A tensor that lacks the tile's axis.
template <Index kCount>
struct Whole {
  template <class T, class Task>
  static RNNFUSE_INLINE void load(T* own, const T* from, const Task&) {
    copy_all<kCount>(own, from);
  }
  template <class T, class Task>
  static RNNFUSE_INLINE void load_gradient(T* own, const T* from, const Task&) {
    copy_all<kCount>(own, from);
  }
  template <class T, class Task>
  static RNNFUSE_INLINE void store(const T* own, T* to, const Task&) {
    copy_all<kCount>(to, own);
  }
  template <class T, class Task>
  static RNNFUSE_INLINE void add(const T* own, T* to, const Task&) {
    for (Index k = 0; k < kCount; ++k) to[k] += own[k];
  }
};

// kSize members of a tensor [kBefore, the tile's axis, kAfter]. In a thread's own memory the
// members are innermost if kAcross, and otherwise outermost.
template <Index kBefore, Index kAfter, Index kSize, bool kAcross>
struct Tile {
  // Whether a whole tile is one run of memory for each of kBefore, on both sides.
  static constexpr bool kRuns = kAcross ? kAfter == 1 : kBefore == 1;

  static constexpr Index own_place(Index before, Index member, Index after) {
    const Index inner = before * kAfter + after;
    return kAcross ? inner * kSize + member : member * kBefore * kAfter + inner;
  }

  template <class T, class Task>
  static RNNFUSE_INLINE void load(T* own, const T* from, const Task& task, bool zeros = false) {
    if (kRuns && task.count == kSize) {
      for (Index b = 0; b < kBefore; ++b) {
        copy_all<kSize * kAfter>(own + b * kSize, from + b * task.whole);
      }
    } else {
      load_members(own, from, task.whole, task.count, zeros);
    }
  }

  // As `load`, where the members are the sequences of tensor k, which may be batch-first.
  template <class T, class Task>
  static RNNFUSE_INLINE void load_rows(T* own, const T* from, const Task& task, int k) {
    if (!task.call.tensors[k].is_batch_first) return load(own, from, task);
    for (Index member = 0; member < kSize; ++member) {
      const T* const row = from + smaller(member, task.count - 1) * task.call.steps * kAfter;
      if constexpr (kAcross) {
        for (Index a = 0; a < kAfter; ++a) own[own_place(0, member, a)] = row[a];
      } else {
        copy_all<kAfter>(own + member * kAfter, row);
      }
    }
  }

  template <class T, class Task>
  static RNNFUSE_INLINE void load_gradient(T* own, const T* from, const Task& task) {
    load(own, from, task, true);
  }

  template <class T, class Task>
  static RNNFUSE_INLINE void store(const T* own, T* to, const Task& task) {
    if (kRuns && task.count == kSize) {
      for (Index b = 0; b < kBefore; ++b) {
        copy_all<kSize * kAfter>(to + b * task.whole, own + b * kSize);
      }
    } else {
      store_members<false>(own, to, task.whole, task.count);
    }
  }

  template <class T, class Task>
  static RNNFUSE_INLINE void add(const T* own, T* to, const Task& task) {
    store_members<true>(own, to, task.whole, task.count);
  }

  // A tile's successive steps lie too far apart for the hardware to follow, in stores as in loads.
  template <class T, class Task>
  static RNNFUSE_INLINE void prefetch(const T*, const T* from, const Task& task) {
    constexpr Index kBytes = kSize * kAfter * sizeof(T);
    if (kBefore * kBytes > 4096 || task.whole <= kSize) return;
    for (Index b = 0; b < kBefore; ++b) {
      const char* const run = reinterpret_cast<const char*>(from + b * task.whole * kAfter);
      for (Index k = 0; k < kBytes; k += kCacheLine) __builtin_prefetch(run + k);
    }
  }

 private:
  template <class T>
  static RNNFUSE_INLINE void load_members(T* __restrict own, const T* __restrict from, Index whole,
                                          Index count, bool zeros) {
    for (Index b = 0; b < kBefore; ++b) {
      for (Index member = 0; member < kSize; ++member) {
        const T* const row = from + (b * whole + smaller(member, count - 1)) * kAfter;
        const bool is_zero = zeros && member >= count;
        for (Index a = 0; a < kAfter; ++a) own[own_place(b, member, a)] = is_zero ? 0 : row[a];
      }
    }
  }

  template <bool kAdd, class T>
  static RNNFUSE_INLINE void store_members(const T* __restrict own, T* __restrict to, Index whole,
                                           Index count) {
    for (Index b = 0; b < kBefore; ++b) {
      for (Index member = 0; member < smaller(count, kSize); ++member) {
        T* const row = to + (b * whole + member) * kAfter;
        for (Index a = 0; a < kAfter; ++a) {
          row[a] = kAdd ? row[a] + own[own_place(b, member, a)] : own[own_place(b, member, a)];
        }
      }
    }
  }
};

}  // namespace rnnfuse::nests
