// Streams, events and graphs, under the rules of capture in the CUDA programming guide.
//
// Work runs as soon as it is submitted, unless its stream is capturing. It then runs at each
// replay.
#include <unistd.h>

#include <memory>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "gpu.h"

// NVIDIA's headers leave these handle types opaque.

struct CUgraph_st {
  std::vector<std::function<void()>> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

namespace simulated {

struct Capture {
  unsigned long long id;
  cudaStream_t origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  cudaGraph_t graph = new CUgraph_st;
  std::set<cudaStream_t> unjoined;  // streams with work that no other has waited for
  bool invalidated = false;
  bool ended = false;
};

}  // namespace simulated

struct CUstream_st {
  int device;
  std::shared_ptr<simulated::Capture> capture;
};

struct CUevent_st {
  bool recorded = false;
  long ticks = 0;
  cudaStream_t stream = nullptr;
  std::shared_ptr<simulated::Capture> capture;
};

namespace simulated {
namespace {

using Captures = std::set<std::shared_ptr<Capture>>;

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool is_default(cudaStream_t stream) {
  return !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

Capture* capture_of(cudaStream_t stream) {
  if (is_default(stream) || !stream->capture || stream->capture->ended) return nullptr;
  return stream->capture.get();
}

cudaError_t invalidate(Capture& capture, cudaError_t status = cudaErrorStreamCaptureUnsupported) {
  capture.invalidated = true;
  return result(status);
}

cudaError_t wait_for_device() {
  while (immortal<Health>().hung) pause();
  return result();
}

cudaError_t poll_device() { return immortal<Health>().hung ? cudaErrorNotReady : result(); }

cudaError_t check_not_capturing(cudaStream_t stream) {
  const auto lock = locked();
  Capture* capture = capture_of(stream);
  return capture ? invalidate(*capture) : check_no_capture();
}

cudaError_t check_not_captured(cudaEvent_t event) {
  const auto lock = locked();
  return event->capture ? invalidate(*event->capture, cudaErrorCapturedEvent) : check_no_capture();
}

}  // namespace

cudaError_t submit(cudaStream_t stream, std::function<void()> work) {
  bind_context();
  if (const cudaError_t fault = result()) return fault;
  if (const auto lock = locked(); Capture* capture = capture_of(stream)) {
    if (capture->invalidated) return result(cudaErrorStreamCaptureInvalidated);
    capture->graph->nodes.push_back(std::move(work));
    capture->unjoined.insert(stream);
    return cudaSuccess;
  }
  // As on a GPU, a fault shows at a later call, and nothing runs behind a kernel that hangs.
  if (!immortal<Health>().hung) work();
  return cudaSuccess;
}

cudaError_t check_no_capture() {
  const auto lock = locked();
  if (thread_mode == cudaStreamCaptureModeRelaxed) return result();
  for (const auto& capture : immortal<Captures>()) {
    const bool own = capture->thread == std::this_thread::get_id();
    const bool forbids = own ? capture->mode != cudaStreamCaptureModeRelaxed
                             : capture->mode == cudaStreamCaptureModeGlobal &&
                                   thread_mode == cudaStreamCaptureModeGlobal;
    if (forbids) return invalidate(*capture);
  }
  return result();
}

cudaError_t wait_for_stream(cudaStream_t stream) {
  const cudaError_t status = check_not_capturing(stream);
  return status ? status : wait_for_device();
}

// The default stream belongs to whichever device is current.
extern "C" int simulated_stream_device(cudaStream_t stream) {
  return is_default(stream) ? context_device() : stream->device;
}

}  // namespace simulated

using namespace simulated;

// Streams.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = new CUstream_st{bind_context(), nullptr};
  return result();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  if (context_device() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  return static_cast<CUresult>(cudaStreamCreate(stream));
}

// A graph or an event may still name the stream.
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  return *priority = 0, cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_stream(stream); }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const cudaError_t status = check_not_capturing(stream);
  return status ? status : poll_device();
}

cudaError_t cudaDeviceSynchronize() {
  const int device = bind_context();
  {
    const auto lock = locked();
    for (const auto& capture : immortal<Captures>()) {
      if (capture->origin->device == device) return invalidate(*capture);
    }
  }
  return wait_for_device();
}

// Events.

cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = new CUevent_st, result(); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = locked();
  *event = {true, immortal<Health>().ticks, stream, capture_of(stream) ? stream->capture : nullptr};
  return result();
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const cudaError_t status = check_not_captured(event);
  return status ? status : poll_device();
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const cudaError_t status = check_not_captured(event);
  return status ? status : wait_for_device();
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->recorded || !end->recorded) return result(cudaErrorInvalidResourceHandle);
  *milliseconds = (end->ticks - start->ticks) * kSecondsPerTick * 1e3;
  return poll_device();
}

// A stream joins a capture by waiting for one of its events. No wait may cross a capture's edge.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const auto lock = locked();
  Capture *waiting = capture_of(stream), *awaited = event->capture.get();
  if (!awaited) {
    const bool crosses = waiting && event->recorded;
    return crosses ? invalidate(*waiting, cudaErrorStreamCaptureIsolation) : result();
  }
  if (awaited->ended) return result(cudaErrorInvalidValue);
  if (is_default(stream)) return invalidate(*awaited, cudaErrorStreamCaptureImplicit);
  if (waiting && waiting != awaited) return invalidate(*waiting, cudaErrorStreamCaptureMerge);
  stream->capture = event->capture;
  if (awaited->unjoined.erase(event->stream)) awaited->unjoined.insert(stream);
  return result();
}

// Graphs.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  const auto previous = std::exchange(thread_mode, static_cast<cudaStreamCaptureMode>(*mode));
  *mode = static_cast<CUstreamCaptureMode>(previous);
  return CUDA_SUCCESS;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long captures = 0;
  const auto lock = locked();
  if (is_default(stream)) return result(cudaErrorStreamCaptureUnsupported);
  if (capture_of(stream)) return result(cudaErrorIllegalState);
  stream->capture.reset(new Capture{++captures, stream, mode, std::this_thread::get_id()});
  immortal<Captures>().insert(stream->capture);
  return result();
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto lock = locked();
  Capture* capture = capture_of(stream);
  *graph = nullptr;
  if (!capture) return result(cudaErrorIllegalState);
  if (capture->origin != stream) return invalidate(*capture, cudaErrorStreamCaptureUnmatched);
  capture->ended = true;
  immortal<Captures>().erase(stream->capture);
  capture->unjoined.erase(stream);
  if (capture->invalidated) return result(cudaErrorStreamCaptureInvalidated);
  if (!capture->unjoined.empty()) return result(cudaErrorStreamCaptureUnjoined);
  *graph = capture->graph;
  return result();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  const auto lock = locked();
  const Capture* capture = capture_of(stream);
  *status = !capture               ? cudaStreamCaptureStatusNone
            : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                   : cudaStreamCaptureStatusActive;
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = capture->graph;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  *count = graph->nodes.size();
  return result(nodes ? cudaErrorNotSupported : cudaSuccess);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = new CUgraphExec_st{*graph};
  return result();
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const auto& node : executable->nodes) submit(stream, node);
  return result();
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete graph, cudaSuccess; }
