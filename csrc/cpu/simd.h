// The vector type of the instruction set that this translation unit is compiled for, and the
// branch-free math on it that the cells need. Time never depends on a value.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#define RNNFUSE_INLINE inline __attribute__((always_inline))
#define RNNFUSE_UNROLL _Pragma("GCC unroll 32")

namespace rnnfuse {
inline namespace RNNFUSE_ISA {

// With RNNFUSE_MIMIC_AVX512 the compiler splits each wide operation, for tests on other processors.
#if defined(__AVX512F__) || defined(RNNFUSE_MIMIC_AVX512)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(RNNFUSE_MIMIC_AVX512) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
  // What loads and stores go through: it may alias T and nothing else, at T's alignment.
  typedef T unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
};

template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class V>
using Scalar = std::decay_t<decltype(V{}[0])>;
template <class V>
using Bits = decltype(V{} < V{});

template <class T, class = std::enable_if_t<std::is_floating_point_v<T>>>
RNNFUSE_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(from);
}

template <class T, class = std::enable_if_t<std::is_floating_point_v<T>>>
RNNFUSE_INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(to) = value;
}

template <class T>
RNNFUSE_INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};  // subtracting zero changes no value, so it compiles to nothing
}

// The first `count` lanes, then zeros.
template <class V>
RNNFUSE_INLINE V first_lanes(V value, int count) {
  V index;
  for (int lane = 0; lane < kLanes<Scalar<V>>; ++lane) index[lane] = lane;
  return index < Scalar<V>(count) ? value : V{};
}

// Transposes the 2 x 2 blocks, each kSpan lanes wide, that `a` and `b` form. Done for every span,
// this transposes a square of vectors.
template <int kSpan, class V, int... kLane>
RNNFUSE_INLINE void butterfly(V& a, V& b, std::integer_sequence<int, kLane...>) {
  constexpr int kB = sizeof...(kLane);
#ifdef __clang__
  V low = __builtin_shufflevector(a, b, (kLane & kSpan ? kB + kLane - kSpan : kLane)...);
  b = __builtin_shufflevector(a, b, (kLane & kSpan ? kB + kLane : kLane + kSpan)...);
#else
  V low = __builtin_shuffle(a, b, Bits<V>{(kLane & kSpan ? kB + kLane - kSpan : kLane)...});
  b = __builtin_shuffle(a, b, Bits<V>{(kLane & kSpan ? kB + kLane : kLane + kSpan)...});
#endif
  a = low;
}

template <class T, int kSpan = kLanes<T> / 2>
RNNFUSE_INLINE void transpose(Vec<T> (&square)[kLanes<T>]) {
  RNNFUSE_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i & kSpan) continue;
    butterfly<kSpan>(square[i], square[i + kSpan], std::make_integer_sequence<int, kLanes<T>>());
  }
  if constexpr (kSpan > 1) transpose<T, kSpan / 2>(square);
}

// In pairs, so that the error does not grow with the vector's width.
template <class T, int kSpan = kLanes<T> / 2>
RNNFUSE_INLINE T sum_lanes(Vec<T> value) {
  Vec<T> other = value;
  butterfly<kSpan>(value, other, std::make_integer_sequence<int, kLanes<T>>());
  if constexpr (kSpan > 1) return sum_lanes<T, kSpan / 2>(value + other);
  return value[0] + other[0];
}

// Lane i of the result is the sum of the lanes of square[i].
template <class T, int kSpan = kLanes<T> / 2>
RNNFUSE_INLINE Vec<T> sum_each(Vec<T> (&square)[kLanes<T>]) {
  RNNFUSE_UNROLL
  for (int i = 0; i < kSpan; ++i) {
    butterfly<kSpan>(square[i], square[i + kSpan], std::make_integer_sequence<int, kLanes<T>>());
    square[i] += square[i + kSpan];
  }
  if constexpr (kSpan > 1) return sum_each<T, kSpan / 2>(square);
  return square[0];
}

template <class V>
RNNFUSE_INLINE V abs(V x) {
  return V(Bits<V>(x) & ~Bits<V>(-V{}));
}

template <class V>
RNNFUSE_INLINE V reciprocal(V x) {
  return 1 / x;
}

// NaN stays NaN.
template <class V>
RNNFUSE_INLINE V clamp(V x, Scalar<V> limit) {
  V high = broadcast(limit), low = -high;
#if defined(__x86_64__) && !defined(RNNFUSE_MIMIC_AVX512)
  // Against constants that it can see, GCC compares and blends where min and max would do.
  asm("" : "+v"(high), "+v"(low));
#endif
  x = high < x ? high : x;
  return low > x ? low : x;
}

// exp(x) = power * (even + odd) / (even - odd): a power of two times a Pade approximant. Its
// division merges with the one that sigmoid and tanh have anyway, which halves the chain of
// dependent operations that a polynomial would need. NaN stays NaN.
template <class V>
struct Exponential {
  using T = Scalar<V>;
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissaBits = kSingle ? 23 : 52;
  static constexpr int kExponentBias = kSingle ? 127 : 1023;
  static constexpr int kOrder = kSingle ? 3 : 6;   // its own error is under a tenth of an ulp
  static constexpr T kLimit = kSingle ? 88 : 709;  // the largest x whose power is finite
  static constexpr double kLn2 = 0.693147180559945309417;

  V power, even, odd;

  // Of kScale * x, with x first clamped to [-limit, limit].
  template <int kScale>
  static RNNFUSE_INLINE Exponential of(V x, T limit) {
    x = clamp(x, limit);
    // Adding 1.5 * 2^mantissa rounds to an integer and leaves it in the low bits.
    constexpr T kRounder = T(int64_t{3} << (kMantissaBits - 1)) + kExponentBias;
    const V rounded = x * T(kScale / kLn2) + kRounder;
    // Rounding ln 2 errs by less than the rounding of x itself did.
    const V r = x - (rounded - kRounder) * T(kLn2 / kScale);
    return {V(Bits<V>(rounded) << kMantissaBits), terms<kScale, 0>(r * r),
            r * terms<kScale, 1>(r * r)};
  }

 private:
  // Every other term of the numerator, from the kFirst-th on, over r^kFirst.
  template <int kScale, int kFirst>
  static RNNFUSE_INLINE V terms(V square) {
    constexpr T kCoefficient = coefficient(kFirst, kScale);
    if constexpr (kFirst + 2 <= kOrder) {
      return terms<kScale, kFirst + 2>(square) * square + kCoefficient;
    }
    return broadcast(kCoefficient);
  }

  static constexpr double coefficient(int k, int scale) {
    if (k == 0) return 1;
    return coefficient(k - 1, scale) * scale * (kOrder - k + 1) / (k * (2 * kOrder - k + 1));
  }
};

template <class V>
RNNFUSE_INLINE V sigmoid(V x) {
  const auto e = Exponential<V>::template of<-1>(x, Exponential<V>::kLimit);
  const V below = e.even - e.odd;
  return below / (e.power * (e.even + e.odd) + below);
}

// (exp(2|x|) - 1) / (exp(2|x|) + 1) with the sign of x, arranged so that nothing cancels near zero.
// Above a half it is taken as 1 minus the rest, which rounds once: the slope, 1 - tanh^2, is made
// of the result's last bits.
template <class V>
RNNFUSE_INLINE V tanh(V x) {
  constexpr Scalar<V> kHalf = 0.5;
  const auto e = Exponential<V>::template of<2>(abs(x), 20);
  const V numerator = (e.power * kHalf - kHalf) * (e.even + e.odd) + e.odd;
  const V rest = e.even - e.odd;
  const Bits<V> near_one = numerator > rest;
  const V ratio = (near_one ? rest : numerator) / (numerator + rest);
  const Bits<V> sign = Bits<V>(x) & Bits<V>(-V{});
  return V(Bits<V>(near_one ? 1 - ratio : ratio) | sign);
}

template <class V>
RNNFUSE_INLINE V quick_tanh(V x) {
  return tanh(x);
}

}  // namespace RNNFUSE_ISA
}  // namespace rnnfuse
