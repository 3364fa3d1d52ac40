// The functions of cells/functions.h, on vectors. Each is within a few ulps, and keeps infinities
// and NaN as the C library does. The rarest are the C library's, a lane at a time.
#pragma once

#include "cpu/storage.h"

namespace rnnfuse::lane {

template <class V>
constexpr bool kSingle = sizeof(Scalar<V>) == 4;
template <class V>
constexpr Scalar<V> kInfinity = __builtin_inf();

template <class Function, class V, class... Others>
RNNFUSE_INLINE V each(Function function, V x, Others... others) {
  RNNFUSE_UNROLL
  for (int k = 0; k < kLanes<Scalar<V>>; ++k) x[k] = function(x[k], others[k]...);
  return x;
}

#define RNNFUSE_EACH(name, builtin)                                          \
  template <class V, class... Others>                                        \
  RNNFUSE_INLINE V name(V x, Others... others) {                             \
    if constexpr (kSingle<V>) {                                              \
      return each([](auto... v) { return builtin##f(v...); }, x, others...); \
    } else {                                                                 \
      return each([](auto... v) { return builtin(v...); }, x, others...);    \
    }                                                                        \
  }

// Where the processor has these three, the compiler makes one instruction of each.
RNNFUSE_EACH(sqrt, __builtin_sqrt)
RNNFUSE_EACH(floor, __builtin_floor)
RNNFUSE_EACH(round, __builtin_rint)
RNNFUSE_EACH(pow, __builtin_pow)
RNNFUSE_EACH(fmod, __builtin_fmod)
RNNFUSE_EACH(atan, __builtin_atan)
RNNFUSE_EACH(library_erf, __builtin_erf)
RNNFUSE_EACH(library_sin, __builtin_sin)
RNNFUSE_EACH(library_cos, __builtin_cos)
#undef RNNFUSE_EACH

// The constraint of an `asm` operand that stays in its floating-point register.
#if defined(__x86_64__)
#define RNNFUSE_IN_REGISTER "+v"
#elif defined(__aarch64__)
#define RNNFUSE_IN_REGISTER "+w"
#else
#define RNNFUSE_IN_REGISTER "+m"
#endif

// Rounded as PyTorch rounds it. Fused with a following sum, a * a - a * a would not be zero.
template <class V>
RNNFUSE_INLINE V mul(V a, V b) {
  V product = a * b;
  asm("" : RNNFUSE_IN_REGISTER(product));
  return product;
}

// From the constant term up.
template <class V, class... Rest>
RNNFUSE_INLINE V polynomial(V x, double first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return broadcast(Scalar<V>(first));
  } else {
    return polynomial(x, rest...) * x + Scalar<V>(first);
  }
}

template <class V>
RNNFUSE_INLINE V exp(V x) {
#if defined(__AVX512F__)
  // exp x = 2^k exp r. One instruction applies the power, and overflows and underflows as it
  // should, so this takes half the time of the division below. The polynomial is fitted on |r| < ln
  // 2 / 2.
  if constexpr (kSingle<V>) {
    x = clamp(x, 105);
    const V rounded = x * 1.442695041f + 0x1.8p23f, k = rounded - 0x1.8p23f;
    const V r = x - k * 0.693359375f + k * 2.12194440e-4f;
    V result = polynomial(r, 1, 1, 4.999998857e-01, 1.666651825e-01, 4.166953718e-02,
                          8.368942190e-03, 1.375131395e-03);
    asm("vscalefps %2, %1, %0" : "=v"(result) : "v"(result), "v"(k));
    return result;
  }
#endif
  // The last binade, and infinity, lie past the limit. A factor of e reaches them.
  constexpr Scalar<V> kLimit = Exponential<V>::kLimit, kE = 2.718281828459045235;
  const auto e = Exponential<V>::template of<1>(x > kLimit ? x - 1 : x, kLimit);
  const V result = e.power * ((e.even + e.odd) / (e.even - e.odd));
  return x > kLimit ? result * kE : result;
}

template <class V>
RNNFUSE_INLINE V expm1(V x) {
  const auto e = Exponential<V>::template of<1>(x, 40);
  return x > 40 ? exp(x) : (e.even * (e.power - 1) + e.odd * (e.power + 1)) / (e.even - e.odd);
}

// x = 2^k m with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
template <class V>
RNNFUSE_INLINE V log(V x) {
  using T = Scalar<V>;
  constexpr int kShift = Exponential<V>::kMantissaBits;
  const Bits<V> k = (Bits<V>(x) - Bits<V>(broadcast(T(0.707106781186547524)))) >> kShift;
  const V m = V(Bits<V>(x) - (k << kShift)), s = (m - 1) / (m + 1), square = s * s;
  V series{};
  RNNFUSE_UNROLL
  for (int n = kSingle<V> ? 9 : 21; n > 1; n -= 2) series = (series + T(2) / n) * square;
  const V result = __builtin_convertvector(k, V) * T(Exponential<V>::kLn2) + (s * series + 2 * s);
  const V special = x == 0 ? broadcast(-kInfinity<V>) : x < 0 ? broadcast(T(__builtin_nan(""))) : x;
  return (x > 0) & (x < kInfinity<V>) ? result : special;
}

// Corrected for what rounding the sum has lost.
template <class V>
RNNFUSE_INLINE V log1p(V x) {
  const V sum = 1 + x;
  return log(sum) + ((sum > 0) & (sum < kInfinity<V>) ? (x - (sum - 1)) / sum : V{});
}

// The polynomial is a weighted minimax fit of atanh(erf x) / x on [0, 4].
template <class V>
RNNFUSE_INLINE V erf(V x) {
  if constexpr (!kSingle<V>) return library_erf(x);
  x = clamp(x, 4);
  return tanh(x * polynomial(x * x, 1.128379274, 1.027690548e-1, -1.918267512e-4, -6.197899017e-4,
                             8.764005147e-5, -5.669066358e-6, 1.418963194e-7));
}

// sin x = ±sin(x - kπ), and cos x likewise with k half an integer.
template <bool kCosine, class V>
RNNFUSE_INLINE V wave(V x) {
  bool far = !kSingle<V>;
  for (int k = 0; k < kLanes<Scalar<V>>; ++k) far |= __builtin_fabs(x[k]) > 4096;
  if (far) return kCosine ? library_cos(x) : library_sin(x);
  const V whole = round(x * 0.318309886f + (kCosine ? 0.5f : 0)), k = whole - (kCosine ? 0.5f : 0);
  // π in parts, of which the first two are short enough for their products to be exact.
  const V r = x - k * 3.140625f - k * 0x1.fb4p-11f - k * 1.50995799e-7f;
  const V sine = r + r * (r * r) *
                         polynomial(r * r, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880,
                                    -1. / 39916800, 1. / 6227020800);
  return floor(whole * 0.5f) * 2 == whole ? sine : -sine;
}

template <class V>
RNNFUSE_INLINE V sin(V x) {
  return wave<false>(x);
}

template <class V>
RNNFUSE_INLINE V cos(V x) {
  return wave<true>(x);
}

}  // namespace rnnfuse::lane
