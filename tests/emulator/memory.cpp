// Every load and store of a kernel is checked here, and its asynchronous stores are delivered.
//
// Kernels are compiled with the address sanitizer's instrumentation and without its runtime, so
// each plain access calls one of the hooks at the end of this file.
#include <link.h>

#include <cstdio>
#include <cstring>

#include "scheduler.h"

namespace emulator {
namespace {

constexpr int kRankShift = 24;  // a shared address is (rank in the cluster, offset)
constexpr int kMaxPendingBytes = (1 << 20) - 1;

thread_local std::vector<Extent> constants;  // the kernel's own image

bool any_holds(const Extent* extents, size_t count, const void* address, size_t bytes) {
  for (size_t i = 0; i < count; ++i) {
    if (extents[i].holds(address, bytes)) return true;
  }
  return false;
}

bool is_global(const void* address, size_t bytes) {
  return any_holds(scheduler->request.extents, scheduler->request.extent_count, address, bytes);
}

void check_aligned(size_t address, size_t bytes, const char* access) {
  if (address % bytes) scheduler->fail("misaligned %s of %zu bytes", access, bytes);
}

void check_global(const void* address, size_t bytes, const char* access) {
  if (!is_global(address, bytes)) scheduler->fail("%s of %zu bytes out of bounds", access, bytes);
  check_aligned(reinterpret_cast<size_t>(address), bytes, access);
}

void check_access(const void* address, size_t bytes, size_t alignment, bool write) {
  const Thread& thread = *scheduler->current;
  if (Extent{thread.stack, thread.stack + kStackBytes}.holds(address, bytes)) return;
  const char* access = write ? "write" : "read";
  if (thread.block->shared.holds(address, bytes) || is_global(address, bytes)) {
    return check_aligned(reinterpret_cast<size_t>(address), alignment, access);
  }
  auto arguments = static_cast<const char*>(scheduler->request.arguments);
  auto position = reinterpret_cast<const char*>(&thread.position);
  Extent readable[] = {{arguments, arguments + scheduler->request.argument_bytes},
                       {position, position + sizeof(Position)}};
  if (!write && (any_holds(readable, 2, address, bytes) ||
                 any_holds(constants.data(), constants.size(), address, bytes))) {
    return;
  }
  scheduler->fail("%s of %zu bytes out of bounds", access, bytes);
}

int find_constants(dl_phdr_info* library, size_t, void* kernel) {
  constants.clear();
  for (int i = 0; i < library->dlpi_phnum; ++i) {
    const auto& segment = library->dlpi_phdr[i];
    auto begin = reinterpret_cast<const char*>(library->dlpi_addr + segment.p_vaddr);
    if (segment.p_type == PT_LOAD) constants.push_back({begin, begin + segment.p_memsz});
  }
  return any_holds(constants.data(), constants.size(), kernel, 1);
}

struct SharedPlace {
  Block* block;
  unsigned offset;

  SharedPlace(unsigned address, size_t bytes) : offset(address % (1 << kRankShift)) {
    block = &scheduler->current->block->cluster->blocks[address >> kRankShift];
    if (!block->shared.holds(block->shared.begin + offset, bytes)) {
      scheduler->fail("shared access of %zu bytes out of bounds", bytes);
    }
    check_aligned(offset, bytes, "shared access");
  }

  Mbarrier& mbarrier() const {
    auto found = block->mbarriers.find(offset);
    if (found == block->mbarriers.end()) scheduler->fail("use of an uninitialised mbarrier");
    return found->second;
  }
};

SharedPlace own_mbarrier(unsigned address) {
  SharedPlace place(address, 8);
  if (place.block != scheduler->current->block) scheduler->fail("the mbarrier is a peer's");
  return place;
}

void update(Mbarrier& barrier, int arrivals, int bytes) {
  barrier.pending -= arrivals, barrier.bytes += bytes;
  if (barrier.pending < 0) scheduler->fail("more arrivals than the mbarrier expects");
  if (abs(barrier.bytes) > kMaxPendingBytes) scheduler->fail("mbarrier byte count out of range");
  if (barrier.pending == 0 && barrier.bytes == 0) {
    barrier.pending = barrier.arrivals, ++barrier.phase;
    scheduler->progress();
  }
}

}  // namespace

void prefetch(const void* address) { check_global(address, 1, "prefetch"); }

void store_relaxed(unsigned long long* address, unsigned long long word) {
  check_global(address, sizeof word, "write");
  scheduler->deliver_later([=] { *address = word; });
}

void load_relaxed(unsigned long long* words, const unsigned long long* address) {
  check_global(address, 2 * sizeof *words, "read");
  memcpy(words, address, 2 * sizeof *words);
}

unsigned shared_address(const void* pointer) {
  const Block& block = *scheduler->current->block;
  if (!block.shared.holds(pointer, 0)) scheduler->fail("shared address out of bounds");
  return block.rank << kRankShift | (static_cast<const char*>(pointer) - block.shared.begin);
}

char* shared_pointer(unsigned address) {
  return scheduler->current->position.shared + address % (1 << kRankShift);
}

unsigned peer_address(unsigned address, int rank) {
  if (rank < 0 || rank >= scheduler->request.cluster) scheduler->fail("no block of rank %d", rank);
  return rank << kRankShift | address % (1 << kRankShift);
}

void mbarrier_init(unsigned barrier, int arrivals) {
  SharedPlace place = own_mbarrier(barrier);
  place.block->mbarriers[place.offset] = {arrivals, arrivals};
}

void mbarrier_arrive_expect(unsigned barrier, int bytes) {
  update(own_mbarrier(barrier).mbarrier(), 1, bytes);
}

bool mbarrier_try_wait(unsigned barrier, unsigned parity) {
  if (parity > 1) scheduler->fail("parity %u is neither 0 nor 1", parity);
  return own_mbarrier(barrier).mbarrier().phase % 2 != parity;
}

void store_async(unsigned address, const unsigned* words, int count, unsigned barrier) {
  int bytes = count * sizeof *words;
  SharedPlace target(address, bytes), counter(barrier, 8);
  if (target.block != counter.block) scheduler->fail("a store and its mbarrier are in two blocks");
  if (!target.block->cluster->synced) scheduler->fail("store to a block that may not have started");
  scheduler->deliver_later([=, values = std::vector(words, words + count)] {
    if (!target.block->live) scheduler->fail("store to a block that has exited");
    memcpy(const_cast<char*>(target.block->shared.begin) + target.offset, values.data(), bytes);
    update(counter.mbarrier(), 0, -bytes);
  });
}

extern "C" {

// Runs a launch. Returns null, or what went wrong.
const char* emulate(const Request* request) {
  thread_local char fault[sizeof scheduler->message];
  dl_iterate_phdr(find_constants, reinterpret_cast<void*>(request->kernel));
  Scheduler launch(*request);
  scheduler = &launch;
  return launch.run() ? nullptr : strcpy(fault, launch.message);
}

#define HOOKS(bytes)                                                                               \
  void __asan_load##bytes##_noabort(void* address) { check_access(address, bytes, bytes, false); } \
  void __asan_store##bytes##_noabort(void* address) { check_access(address, bytes, bytes, true); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)

void __asan_loadN_noabort(void* address, size_t bytes) { check_access(address, bytes, 1, false); }
void __asan_storeN_noabort(void* address, size_t bytes) { check_access(address, bytes, 1, true); }
void __asan_handle_no_return() {}

}  // extern "C"

}  // namespace emulator
