// The parts of cuBLAS and cuDNN that need a device. cublas.py and cudnn.py do their arithmetic.
//
// cuDNN's descriptors and its layout of the weights work without one, and stay the real library's.

// cuBLAS needs only the names of the 16-bit types. Their headers need a wheel that PyTorch lacks.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
struct __half;
struct __nv_bfloat16;

#include <cublas_v2.h>
#include <cudnn.h>

#include <cstring>
#include <map>

#include "gpu.h"

struct cublasContext {
  int device;
  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
};

// The real library is handed this too, and finds only zeros where it looks.
struct cudnnContext {
  char real_librarys[1 << 16] = {};
  cudaStream_t stream = nullptr;
};

namespace simulated {
namespace {

struct Dropout {
  float probability = 0;
  void* states = nullptr;  // on the device: the seed of the next masks
};

using Dropouts = std::map<cudnnDropoutDescriptor_t, Dropout>;

}  // namespace

extern "C" float simulated_dropout(cudnnDropoutDescriptor_t descriptor, void** states) {
  const auto lock = locked();
  const Dropout& dropout = immortal<Dropouts>()[descriptor];
  *states = dropout.states;
  return dropout.probability;
}

}  // namespace simulated

using namespace simulated;

// cuBLAS. Making a handle allocates.

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  if (check_no_capture()) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = new cublasContext{bind_context()};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t, void*, size_t) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t math) {
  handle->math = math;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* math) {
  *math = handle->math;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transpose_a,
                                          cublasOperation_t transpose_b, int m, int n, int k,
                                          const void* alpha, const void* a, cudaDataType a_type,
                                          int a_leading, long long a_stride, const void* b,
                                          cudaDataType b_type, int b_leading, long long b_stride,
                                          const void* beta, void* c, cudaDataType c_type,
                                          int c_leading, long long c_stride, int count,
                                          cublasComputeType_t compute, cublasGemmAlgo_t) {
  // The real one may load a kernel or allocate, which a strict capture forbids.
  if (handle->device != context_device() || check_no_capture()) {
    return CUBLAS_STATUS_EXECUTION_FAILED;
  }
  return forward<cublasStatus_t>(__func__, handle->stream, handle->math, compute, count, m, n, k,
                                 alpha, beta, transpose_a, transpose_b, a, a_type, a_leading,
                                 a_stride, b, b_type, b_leading, b_stride, c, c_type, c_leading,
                                 c_stride);
}

// cuDNN.

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  bind_context();
  if (check_no_capture()) return CUDNN_STATUS_INTERNAL_ERROR;
  *handle = new cudnnContext;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t, size_t* bytes) {
  *bytes = sizeof(unsigned long long);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnRestoreDropoutDescriptor(cudnnDropoutDescriptor_t descriptor, cudnnHandle_t,
                                            float probability, void* states, size_t,
                                            unsigned long long) {
  const auto lock = locked();
  immortal<Dropouts>()[descriptor] = {probability, states};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetDropoutDescriptor(cudnnDropoutDescriptor_t descriptor, cudnnHandle_t handle,
                                        float probability, void* states, size_t bytes,
                                        unsigned long long seed) {
  if (states) submit(handle->stream, [=] { std::memcpy(states, &seed, sizeof seed); });
  return cudnnRestoreDropoutDescriptor(descriptor, handle, probability, states, bytes, seed);
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                        cudnnForwardMode_t mode, cudnnRNNDataDescriptor_t x_layout,
                                        size_t* workspace_bytes, size_t* reserve_bytes) {
  *workspace_bytes = 0;
  if (!reserve_bytes) return CUDNN_STATUS_SUCCESS;
  *reserve_bytes = 0;
  if (mode == CUDNN_FWD_MODE_INFERENCE) return CUDNN_STATUS_SUCCESS;
  return forward<cudnnStatus_t>(__func__, handle, rnn, x_layout, reserve_bytes);
}

cudnnStatus_t cudnnRNNForward(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                              cudnnForwardMode_t mode, const int32_t[],
                              cudnnRNNDataDescriptor_t x_layout, const void* x,
                              cudnnRNNDataDescriptor_t, void* y, cudnnTensorDescriptor_t,
                              const void* hx, void* hy, cudnnTensorDescriptor_t, const void* cx,
                              void* cy, size_t, const void* weights, size_t, void*, size_t,
                              void* reserve) {
  return forward<cudnnStatus_t>(__func__, handle, handle->stream, rnn, x_layout,
                                mode == CUDNN_FWD_MODE_TRAINING, x, y, hx, hy, cx, cy, weights,
                                reserve);
}

cudnnStatus_t cudnnRNNBackwardData_v8(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                      const int32_t[], cudnnRNNDataDescriptor_t, const void*,
                                      const void* dy, cudnnRNNDataDescriptor_t x_layout, void* dx,
                                      cudnnTensorDescriptor_t, const void* hx, const void* dhy,
                                      void* dhx, cudnnTensorDescriptor_t, const void* cx,
                                      const void* dcy, void* dcx, size_t, const void* weights,
                                      size_t, void*, size_t, void* reserve) {
  return forward<cudnnStatus_t>(__func__, handle, handle->stream, rnn, x_layout, dy, dx, hx, dhy,
                                dhx, cx, dcy, dcx, weights, reserve);
}

cudnnStatus_t cudnnRNNBackwardWeights_v8(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                         cudnnWgradMode_t mode, const int32_t[],
                                         cudnnRNNDataDescriptor_t x_layout, const void*,
                                         cudnnTensorDescriptor_t, const void*,
                                         cudnnRNNDataDescriptor_t, const void*, size_t,
                                         void* gradients, size_t, void*, size_t, void* reserve) {
  if (mode != CUDNN_WGRAD_MODE_ADD) return CUDNN_STATUS_NOT_SUPPORTED;
  return forward<cudnnStatus_t>(__func__, handle, handle->stream, rnn, x_layout, gradients,
                                reserve);
}
