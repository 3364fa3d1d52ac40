// Views of matrices, and the packed layout that the product kernel multiplies by.
#pragma once

#include "cpu/call.h"
#include "cpu/storage.h"

namespace rnnfuse {
inline namespace RNNFUSE_ISA {

constexpr Index kCacheLine = 64;

constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
constexpr Index larger(Index a, Index b) { return a < b ? b : a; }
constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }

template <class T>
constexpr Index vectors_in(Index width) {
  return divide_up(width, kLanes<T>);
}

// An odd number of cache lines, so that successive rows fall into different cache sets.
template <class T>
constexpr Index spread(Index width) {
  return (divide_up(width * sizeof(T), kCacheLine) | 1) * (kCacheLine / sizeof(T));
}

template <class T>
struct Rows {
  T* data;
  Index stride;

  T* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row, Index column = 0) const { return {(*this)[row] + column, stride}; }
  operator Rows<const T>() const { return {data, stride}; }
};

// A [depth, columns] matrix as strips one vector wide: row v holds strip v, `depth` vectors long.
// Any number of neighbouring strips makes a tile, so one packing serves every tile shape.
template <class T>
struct Strips : Rows<T> {
  Index depth_stride = kLanes<Wide<T>>;

  // A row-major matrix, a whole number of vectors wide, is strips as it stands.
  static Strips in_place(Rows<const T> rows) {
    return {{const_cast<T*>(rows.data), kLanes<T>}, rows.stride};
  }
  Strips from(Index strip, Index depth = 0) const {
    return {Rows<T>::from(strip, depth * depth_stride), depth_stride};
  }
};

// Fewer than 2 * kMost values, as two moves that may overlap.
template <int kMost, class T>
RNNFUSE_INLINE void copy_few(T* to, const T* from, Index count) {
  if (count >= kMost) {
    __builtin_memcpy(to, from, kMost * sizeof(T));
    __builtin_memcpy(to + count - kMost, from + count - kMost, kMost * sizeof(T));
  } else if constexpr (kMost > 1) {
    copy_few<kMost / 2>(to, from, count);
  }
}

// Rows are short, and a call to memcpy would cost more than the copy.
template <class To, class From>
RNNFUSE_INLINE void copy(To* to, const From* from, Index count) {
  constexpr int kL = kLanes<Wide<To>>;
  const Index last = count - kL;
  if constexpr (std::is_same_v<To, From>) {
    if (last < 0) return copy_few<kL / 2>(to, from, count);
  }
  if (last < 0) return store_first(to, load_first(from, count), count);
  for (Index k = 0; k < last; k += kL) store(to + k, load(from + k));
  store(to + last, load(from + last));
}

// `to` has room for whole vectors.
template <class T, class Stored>
RNNFUSE_INLINE void add_row(T* to, const Stored* from, Index count) {
  for (Index k = 0; k < count; k += kLanes<T>) {
    store(to + k, load(to + k) + load_first(from + k, count - k));
  }
}

template <class T>
RNNFUSE_INLINE void fill(T* to, T value, Index count) {
  for (Index k = 0; k < count; ++k) to[k] = value;
}

// `count` values, which may be none, then zeros up to `padded`.
template <class T, class Pointer>
RNNFUSE_INLINE void copy_padded(T* to, Pointer from, Index count, Index padded) {
  for (Index k = 0; k < padded; k += kLanes<T>) store(to + k, load_first(from + k, count - k));
}

// `from(row)` points to a row of a [depth, columns] matrix.
template <class T, class Row>
void pack(Strips<T> to, Row from, Index depth, Index columns) {
  constexpr int kL = kLanes<T>, kRowsAtOnce = 8;  // so that each strip is written in whole lines
  for (Index first = 0; first < depth; first += kRowsAtOnce) {
    const Index count = smaller(kRowsAtOnce, depth - first);
    decltype(from(0)) rows[kRowsAtOnce];
    for (Index i = 0; i < count; ++i) rows[i] = from(first + i);
    for (Index v = 0; v < vectors_in<T>(columns); ++v) {
      for (Index i = 0; i < count; ++i) {
        store(to[v] + (first + i) * kL, load_first(rows[i] + v * kL, columns - v * kL));
      }
    }
  }
}

// `from(column)` points to a column, `depth` long, which is how PyTorch stores a weight.
template <class T, class Column>
void pack_transposed(Strips<T> to, Column from, Index depth, Index columns) {
  constexpr int kL = kLanes<T>;
  for (Index v = 0; v < vectors_in<T>(columns); ++v) {
    decltype(from(0)) lanes[kL];  // past the last column it is read again, into lanes of padding
    for (int i = 0; i < kL; ++i) lanes[i] = from(smaller(v * kL + i, columns - 1));
    for (Index k = 0; k < depth; k += kL) {
      Vec<T> square[kL];
      RNNFUSE_UNROLL
      for (int i = 0; i < kL; ++i) square[i] = load_first(lanes[i] + k, depth - k);
      transpose<T>(square);
      RNNFUSE_UNROLL
      for (int i = 0; i < kL; ++i) {
        if (k + i < depth) store(to[v] + (k + i) * to.depth_stride, square[i]);
      }
    }
  }
}

}  // namespace RNNFUSE_ISA
}  // namespace rnnfuse
