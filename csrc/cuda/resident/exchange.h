// How values cross between threads: the only thing in which the tiers differ.
//
// A *channel* is a mailbox in each block that is filled exactly once a step.
// `sender(block, place)` gives a function `send(blocks_on, bytes_on, value)` that writes to one,
// where the first two arguments are to be constants: they end up in the instruction. Every thread
// then calls `receive`, which returns the full mailbox in shared memory. Nothing says that a
// mailbox is free again: the next values depend on the last ones, and
// docs/internals/cuda-kernels.md shows why that is enough.
#pragma once

#include "cuda/resident/tiling.h"

namespace rnnfuse::resident {

// Filled in by `rnnfuse/backends/cuda/resident/memory.py`. Places are byte offsets.
struct Channel {
  int bytes;       // that arrive each step
  int fold;        // how many equal parts of those are added up on the way; more than 1 in a grid
  int buffers;     // 1, or 2 that alternate
  bool remote;     // whether it spans blocks
  bool spare_bit;  // whether the last bit of every other float may be lost
  int mailbox;     // in shared memory
  int mailboxes;   // as many as buffers, unless a barrier protects a grid's copy of the words
  int barriers;    // in shared memory: an mbarrier for each buffer, in a cluster
  int copies;      // sends in a broadcast; in a grid a few blocks read each, to spread polls
  int words;       // in the group's workspace
};

// The channels that follow a stage.
enum Purpose { kOperands, kPartials, kSums, kPurposes };
constexpr int channel_after(int stage, Purpose purpose) { return stage * kPurposes + purpose; }

// A wait of millions of steps means that a peer is dead, so the launch fails.
constexpr unsigned kMaxPolls = 1 << 24;
// But a grid's peer may not have started: a cooperative launch promises only that it will, and a
// collective on another stream can hold its multiprocessor. So the first wait may last 16 times as
// long, which is an estimated minute or two.
constexpr unsigned kMaxFirstPolls = 1 << 28;

RNNFUSE_INLINE void poll_failed(unsigned& polls, unsigned limit = kMaxPolls) {
  if (++polls == limit) ptx::trap();
  ptx::yield();
}

// Within a block: stores to shared memory, then one barrier.
template <class Plan>
class BlockExchange {
 public:
  static constexpr bool kPoolsLanes = false;       // see `broadcast_tile`
  static constexpr bool kWaitDrainsLoads = false;  // see `Worker::gather`

  RNNFUSE_INLINE explicit BlockExchange(void* /*workspace*/)
      : shared_(ptx::pin(ptx::shared_address(ptx::shared_memory()))),
        thread_(ptx::pin(ptx::thread_index())) {}
  RNNFUSE_INLINE void next_step() { ++step_; }
  RNNFUSE_INLINE void flush() const {}
  RNNFUSE_INLINE void close() {}

  template <int kChannel>
  RNNFUSE_INLINE auto sender(int /*block*/, int place) const {
    char* target = ptx::shared_pointer(mailbox<kChannel>() + place);
    return [=](int, int bytes_on, auto value) { at<decltype(value)>(target + bytes_on) = value; };
  }

  template <int kChannel>
  RNNFUSE_INLINE const char* receive() {
    ptx::sync_block();
    return ptx::shared_pointer(mailbox<kChannel>());
  }

 protected:
  template <int kChannel>
  RNNFUSE_INLINE int buffer() const {
    constexpr unsigned kBuffers = Plan::channel(kChannel).buffers;
    return step_ % kBuffers;
  }

  // How often this step's buffer has been filled before.
  template <int kChannel>
  RNNFUSE_INLINE unsigned use() const {
    constexpr unsigned kBuffers = Plan::channel(kChannel).buffers;
    return step_ / kBuffers;
  }

  template <int kChannel>
  RNNFUSE_INLINE unsigned mailbox() const {
    constexpr Channel kIt = Plan::channel(kChannel);
    return shared_ + kIt.mailbox +
           (kIt.mailboxes == 1 ? 0 : buffer<kChannel>() * (kIt.bytes / kIt.fold));
  }

  const unsigned shared_;
  const int thread_;

 private:
  unsigned step_ = 0;
};

// Within a cluster: asynchronous stores straight into the peers' mailboxes. Each buffer has an
// mbarrier, whose phase ends when thread 0 has announced the channel's bytes and all have landed.
template <class Plan>
class ClusterExchange : public BlockExchange<Plan> {
  using Local = BlockExchange<Plan>;

 public:
  static constexpr bool kPoolsLanes = Plan::kBlocks > 4;
  static constexpr bool kWaitDrainsLoads = true;

  RNNFUSE_INLINE explicit ClusterExchange(void* workspace) : Local(workspace) {
    static_for<Plan::kChannels>([&](auto channel) {
      constexpr int kChannel = decltype(channel)::value;
      constexpr Channel kIt = Plan::channel(kChannel);
      if (kIt.remote && ptx::thread_index() < kIt.buffers) {
        ptx::mbarrier_init(barrier<kChannel>(ptx::thread_index()), /*arrivals=*/1);
        ptx::mbarrier_arrive_expect(barrier<kChannel>(ptx::thread_index()), kIt.bytes);
      }
    });
    ptx::sync_cluster();  // every peer has started, and its mbarriers are ready
  }

  // Each block has waited for all that was sent to it, so after this no store is in flight.
  RNNFUSE_INLINE void close() { ptx::sync_cluster(); }

  template <int kChannel>
  RNNFUSE_INLINE auto sender(int block, int place) const {
    if constexpr (Plan::channel(kChannel).remote) {
      unsigned target = this->template mailbox<kChannel>() + place;
      unsigned counter = barrier<kChannel>(this->template buffer<kChannel>());
      return [=](int blocks_on, int bytes_on, auto value) {
        ptx::store_async(ptx::peer_address(target, block + blocks_on) + bytes_on, value.word,
                         ptx::peer_address(counter, block + blocks_on));
      };
    } else {
      return Local::template sender<kChannel>(block, place);
    }
  }

  template <int kChannel>
  RNNFUSE_INLINE const char* receive() {
    constexpr Channel kIt = Plan::channel(kChannel);
    if constexpr (kIt.remote) {
      unsigned counter = barrier<kChannel>(this->template buffer<kChannel>());
      unsigned parity = this->template use<kChannel>() % 2;
      for (unsigned polls = 0; !ptx::mbarrier_try_wait(counter, parity);) poll_failed(polls);
      ptx::acquire_cluster_shared();
      if (this->thread_ == 0) ptx::mbarrier_arrive_expect(counter, kIt.bytes);
      return ptx::shared_pointer(this->template mailbox<kChannel>());
    } else {
      return Local::template receive<kChannel>();
    }
  }

 private:
  template <int kChannel>
  RNNFUSE_INLINE unsigned barrier(int buffer) const {
    constexpr int kFirst = Plan::channel(kChannel).barriers;
    return this->shared_ + kFirst + 8 * buffer;
  }
};

// Across the GPU: 64-bit words in L2 that say themselves which step they belong to, so one store
// and one load take the place of store, fence, flag, poll and load. A word is 32 bits of payload
// and a tag, or two floats of which one gives its last bit to the tag. The workspace starts at
// zero.
template <class Plan>
class GridExchange : public BlockExchange<Plan> {
  using Local = BlockExchange<Plan>;
  using Word = unsigned long long;
  static constexpr int kInFlight = 8;  // loads of 16 bytes, by each thread

 public:
  RNNFUSE_INLINE explicit GridExchange(void* workspace)
      : Local(workspace),
        workspace_(ptx::pin(ptx::global_address(workspace) +
                            Word{block_index() / Plan::kBlocks} * Plan::kWorkspaceBytes)) {}

  // Keeps the sends so far ahead of the next reads. The assembler would otherwise put them all
  // off until every product is done, and spill what waits.
  RNNFUSE_INLINE void flush() const { ptx::sync_warp(); }

  template <int kChannel>
  RNNFUSE_INLINE auto sender(int copy, int place) const {
    if constexpr (Plan::channel(kChannel).remote) {
      Word* first = words<kChannel>(copy, place);
      return [first, tag = tag<kChannel>()](int copies_on, int bytes_on, auto value) {
        constexpr Channel kIt = Plan::channel(kChannel);
        constexpr int kPayloadBytes = kIt.spare_bit ? 8 : 4;
        Word* target = first + (copies_on * kIt.bytes + bytes_on) / kPayloadBytes;
        if constexpr (kIt.spare_bit) {
          static_assert(sizeof value == sizeof(Word));
          ptx::store_relaxed(target,
                             Word{value.word[1]} << 32 | ((value.word[0] & ~1u) | (tag & 1)));
        } else {
          RNNFUSE_UNROLL
          for (unsigned bits : value.word) ptx::store_relaxed(target++, Word{bits} << 32 | tag);
        }
      };
    } else {
      return Local::template sender<kChannel>(copy, place);
    }
  }

  template <int kChannel>
  RNNFUSE_INLINE const char* receive() {
    if constexpr (Plan::channel(kChannel).remote) collect<kChannel>();
    return Local::template receive<kChannel>();
  }

 private:
  static RNNFUSE_INLINE unsigned block_index() { return ptx::block_index(); }

  // Its last bit is enough: a word holds this use of its buffer or the one before, which was read.
  template <int kChannel>
  RNNFUSE_INLINE unsigned tag() const {
    return ~this->template use<kChannel>();
  }

  template <int kChannel>
  RNNFUSE_INLINE Word* words(int copy, int offset) const {
    constexpr Channel kIt = Plan::channel(kChannel);
    int payload = (this->template buffer<kChannel>() * kIt.copies + copy) * kIt.bytes + offset;
    return &at<Word>(ptx::global_pointer(workspace_, payload, kIt.spare_bit ? 1 : 2) + kIt.words);
  }

  // The block's threads copy the payload to the mailbox, a *piece* of two words at a time. A
  // thread's loads are numbered by round and then by the part that is folded in.
  template <int kChannel>
  RNNFUSE_INLINE void collect() {
    constexpr Channel kIt = Plan::channel(kChannel);
    constexpr int kPayload = kIt.spare_bit ? 4 : 2, kPieceBytes = 4 * kPayload;
    constexpr int kFold = kIt.fold, kPieces = kIt.bytes / kFold / kPieceBytes;
    constexpr int kLoads = ceil_div(kPieces, Plan::kThreads) * kFold;
    static_assert(kPieces * kFold * kPieceBytes == kIt.bytes);
    const int thread = this->thread_;
    const int copy = block_index() % Plan::kBlocks % kIt.copies;
    const Word* source = words<kChannel>(copy, thread * kPieceBytes);
    char* target = ptx::shared_pointer(this->template mailbox<kChannel>()) + thread * kPieceBytes;
    const unsigned expected = tag<kChannel>();
    const unsigned limit = this->template use<kChannel>() == 0 ? kMaxFirstPolls : kMaxPolls;

    auto first_piece = [](int load) { return load / kFold * Plan::kThreads; };
    auto wanted = [&](int load) {
      int left = kPieces - first_piece(load);
      return load < kLoads && (left >= Plan::kThreads || thread < left);
    };

    Words<kPayload> total = {};
    RNNFUSE_UNROLL
    for (int first = 0; first < kLoads; first += kInFlight) {
      Word piece[kInFlight][2];
      auto load = [&](int i) {
        int index = first_piece(first + i) + (first + i) % kFold * kPieces;
        ptx::load_relaxed(piece[i], source + 2 * index);
      };
      auto stale = [&](int i) {
        return (unsigned(piece[i][0]) ^ expected) | (unsigned(piece[i][1]) ^ expected);
      };
      RNNFUSE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        piece[i][0] = piece[i][1] = expected;
        if (wanted(first + i)) load(i);
        // A large mailbox is not asked for until part of it is there: failed polls crowd L2.
        if (first + i == 0 && kLoads > kInFlight / 2) {
          for (unsigned polls = 0; stale(0) % 2; load(0)) poll_failed(polls, limit);
        }
      }
      for (unsigned polls = 0;;) {
        unsigned any_stale = 0;
        RNNFUSE_UNROLL
        for (int i = 0; i < kInFlight; ++i) any_stale |= stale(i);
        if (any_stale % 2 == 0) break;
        poll_failed(polls, limit);
        RNNFUSE_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          if (first + i < kLoads && stale(i) % 2) load(i);
        }
      }

      RNNFUSE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (!wanted(first + i)) continue;
        int part = (first + i) % kFold;
        RNNFUSE_UNROLL
        for (int k = 0; k < kPayload; ++k) {
          Word word = piece[i][2 * k / kPayload];
          unsigned bits = kIt.spare_bit && k % 2 == 0 ? unsigned(word) & ~1u : word >> 32;
          float sum = ptx::bits_float(total.word[k]) + ptx::bits_float(bits);
          total.word[k] = part == 0 ? bits : ptx::float_bits(sum);
        }
        if (part == kFold - 1) {
          at<Words<kPayload>>(target + first_piece(first + i) * kPieceBytes) = total;
        }
      }
    }
  }

  const Word workspace_;  // the address of this group's part
};

// Sends to every block a value that kSenders lanes hold alike. This lane is number `sender`.
template <class Plan, int kChannel, int kSenders = 1, int kCount>
RNNFUSE_INLINE void broadcast(const typename Plan::Exchange& exchange, int place, int bytes_on,
                              Words<kCount> value, int sender = 0) {
  constexpr int kCopies = Plan::channel(kChannel).copies;
  auto send = exchange.template sender<kChannel>(sender, place);
  RNNFUSE_UNROLL
  for (int first = 0; first < kCopies; first += kSenders) {
    if (first + kSenders <= kCopies || first + sender < kCopies) {
      send(first, bytes_on, value);
    }
  }
}

// Sends to every block a value from each lane 4g + t, where neighbouring g have neighbouring
// places. For a large cluster, lanes first pool 16 bytes and then share out the receivers.
template <class Plan, int kChannel, int kCount>
RNNFUSE_INLINE void broadcast_tile(const typename Plan::Exchange& exchange, int place, int bytes_on,
                                   Words<kCount> value, int lane) {
  constexpr int kSenders = 4 / kCount;
  if constexpr (Plan::Exchange::kPoolsLanes) {
    constexpr int kSenderBits = (kSenders - 1) * kQuadRows;
    Words<4> pooled;
    RNNFUSE_UNROLL
    for (int i = 0; i < 4; ++i) {
      int source = (lane & ~kSenderBits) + i / kCount * kQuadRows;
      pooled.word[i] = ptx::shuffle(value.word[i % kCount], source);
    }
    broadcast<Plan, kChannel, kSenders>(exchange, place & ~15, bytes_on, pooled,
                                        (lane & kSenderBits) >> 2);
  } else {
    broadcast<Plan, kChannel>(exchange, place, bytes_on, value);
  }
}

}  // namespace rnnfuse::resident
