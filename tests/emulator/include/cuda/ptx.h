// The host model of `csrc/cuda/ptx.h`, which documents each function.
#pragma once

#include "machine.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)

// <math.h> would take longer to compile than most kernels.
extern "C" {
double exp(double) noexcept, fabs(double) noexcept, sqrt(double) noexcept, tanh(double) noexcept;
float expf(float) noexcept, fabsf(float) noexcept, sqrtf(float) noexcept, tanhf(float) noexcept;
float exp2f(float) noexcept, fmaf(float, float, float) noexcept;
double expm1(double) noexcept, log(double) noexcept, log1p(double) noexcept, erf(double) noexcept;
float expm1f(float) noexcept, logf(float) noexcept, log1pf(float) noexcept, erff(float) noexcept;
double sin(double) noexcept, cos(double) noexcept, atan(double) noexcept, floor(double) noexcept;
float sinf(float) noexcept, cosf(float) noexcept, atanf(float) noexcept, floorf(float) noexcept;
double rint(double) noexcept, pow(double, double) noexcept, fmod(double, double) noexcept;
float rintf(float) noexcept, powf(float, float) noexcept, fmodf(float, float) noexcept;
}

namespace rnnfuse::ptx {

using emulator::load_relaxed;
using emulator::mbarrier_arrive_expect;
using emulator::mbarrier_init;
using emulator::mbarrier_try_wait;
using emulator::peer_address;
using emulator::shared_address;
using emulator::shared_pointer;
using emulator::store_relaxed;
using emulator::sync_block;
using emulator::sync_cluster;
using emulator::tanh_approx;
using emulator::trap;
using emulator::yield;

inline int thread_index() { return emulator::position().thread; }
inline int block_threads() { return emulator::position().threads; }
inline int block_index(int axis = 0) { return emulator::position().block[axis]; }
inline int grid_blocks(int axis = 0) { return emulator::position().grid[axis]; }
inline char* shared_memory() { return emulator::position().shared; }

template <class T>
T shuffle(T value, int lane) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle(bits, lane);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T>
T shuffle_xor(T value, int mask) {
  return shuffle(value, (thread_index() % 32) ^ mask);
}

inline void sync_warp() { shuffle(0, 0); }

template <class T>
T pin(T value) {
  return shuffle(value, thread_index());
}

inline unsigned float_bits(float value) { return __builtin_bit_cast(unsigned, value); }
inline float bits_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float f16_to_f32(unsigned short bits) { return emulator::from_f16(bits); }
inline float bf16_to_f32(unsigned short bits) { return bits_float(unsigned{bits} << 16); }
inline unsigned short f32_to_f16(float value) { return emulator::to_f16(value); }
inline unsigned short f32_to_bf16(float value) { return emulator::to_bf16(value); }
inline unsigned f32_to_f16x2(float first, float second) {
  return f32_to_f16(first) | unsigned{f32_to_f16(second)} << 16;
}
inline unsigned f32_to_bf16x2(float first, float second) {
  return f32_to_bf16(first) | unsigned{f32_to_bf16(second)} << 16;
}
inline unsigned f32_to_tf32(float value) { return emulator::to_tf32(value); }

inline float rcp_approx(float x) { return 1 / x; }
inline float ex2_approx(float x) { return ::exp2f(x); }
inline float rsqrt_approx(float x) { return static_cast<float>(1 / ::sqrt(x)); }

inline void mma_f16(float (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  emulator::mma(emulator::Format::kF16, d, a, b);
}
inline void mma_bf16(float (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  emulator::mma(emulator::Format::kBf16, d, a, b);
}
inline void mma_tf32(float (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  emulator::mma(emulator::Format::kTf32, d, a, b);
}

inline unsigned long long global_address(const void* pointer) {
  return reinterpret_cast<unsigned long long>(pointer);
}
inline char* global_pointer(unsigned long long address, unsigned index, unsigned stride) {
  return reinterpret_cast<char*>(address + 1ull * index * stride);
}

inline void acquire_cluster_shared() {}
inline void prefetch_l2(const void* address) { emulator::prefetch(address); }

template <int kCount>
void store_async(unsigned address, const unsigned (&words)[kCount], unsigned barrier) {
  emulator::store_async(address, words, kCount, barrier);
}

}  // namespace rnnfuse::ptx
