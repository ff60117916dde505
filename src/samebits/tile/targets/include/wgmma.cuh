// Hopper: one thread fetches tiles by TMA into rings of slots, and groups of four warps multiply them by wgmma.

#include "nvidia.cuh"

struct __align__(64) TensorMap {
  unsigned long long opaque[16];
};

// One lane of the warp, always the same.
INLINE bool elected() {
  unsigned chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// The compiler then knows that a warp shares x, and keeps it rather than working it out again.
INLINE unsigned uniform(unsigned x) { return __shfl_sync(~0u, x, 0); }

INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Every block's barriers are ready after this, and so is all that earlier kernels wrote.
INLINE void start() {
  if (CLUSTER > 1) {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  }
  __syncthreads();
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

template <int REGISTERS> INLINE void shrink_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> INLINE void grow_to() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// After 2^35 cycles, about 20 s, the kernel fails rather than hangs.
INLINE void await(unsigned barrier, unsigned parity) {
  asm volatile(R"({
    .reg .pred p;
    .reg .u64 since, now;
    mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;
    @p bra DONE;
    mov.u64 since, %clock64;
  AGAIN:
    mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;
    @p bra DONE;
    mov.u64 now, %clock64;
    sub.u64 now, now, since;
    setp.lt.u64 p, now, 0x800000000;
    @p bra AGAIN;
    trap;
  DONE:
  })" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

struct Slot {
  unsigned address, full;
};

// DEPTH slots of SIZE bytes from START, of which BYTES are filled. Each has two barriers, from BARRIERS on: `full`
// counts the bytes as they come, and `empty` the warps that are done with them, in all of the BLOCKS that it is fetched
// for.
template <int START, int DEPTH, int SIZE, int BYTES, int BARRIERS, int BLOCKS> struct Ring {
  unsigned memory, head = 0, parity = 0, tail = 0;

  INLINE unsigned full(unsigned slot) const { return memory + BARRIERS + 16 * slot; }
  INLINE unsigned empty(unsigned slot) const { return full(slot) + 8; }

  INLINE void prepare() {
    for (int slot = 0; slot < DEPTH; slot++) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full(slot)) : "memory");
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(empty(slot)), "n"(WARPS_DOWN * BLOCKS) : "memory");
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  INLINE Slot advance() {
    const Slot slot{memory + START + head * SIZE, full(head)};
    if (++head == DEPTH) head = 0, parity ^= 1;
    return slot;
  }
  // `missing` bytes of the slot will not be fetched.
  INLINE Slot claim(int missing = 0) {
    await(empty(head), parity ^ 1);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full(head)), "r"(BYTES - missing)
                 : "memory");
    return advance();
  }
  // A block must outlast the arrivals that its neighbours send it.
  INLINE void drain() {
    for (int slot = 0; BLOCKS > 1 && slot < DEPTH; slot++) await(empty(head), parity ^ 1), advance();
  }
  INLINE unsigned receive() {
    await(full(head), parity);
    return advance().address;
  }
  INLINE void release() {
    if (BLOCKS == 1 && lane() == 0)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(empty(tail)) : "memory");
    if (BLOCKS > 1 && lane() < BLOCKS)
      asm volatile(
          "{ .reg .u32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(
              empty(tail)),
          "r"(lane())
          : "memory");
    if (++tail == DEPTH) tail = 0;
  }
};

// TMA counts axes from the contiguous one. The first operands of each instruction are its five coordinates.
#define TMA(BEFORE, AFTER, ...)                                                                                    \
  if constexpr (N == 2)                                                                                            \
    asm volatile("cp.async.bulk.tensor.2d" BEFORE "{%0, %1}" AFTER ::"r"(x), "r"(y), "r"(0), "r"(0), "r"(0),       \
                 __VA_ARGS__                                                                                       \
                 : "memory");                                                                                      \
  if constexpr (N == 3)                                                                                            \
    asm volatile("cp.async.bulk.tensor.3d" BEFORE "{%0, %1, %2}" AFTER ::"r"(x), "r"(y), "r"(place.at[2]), "r"(0), \
                 "r"(0), __VA_ARGS__                                                                               \
                 : "memory");                                                                                      \
  if constexpr (N == 4)                                                                                            \
    asm volatile("cp.async.bulk.tensor.4d" BEFORE "{%0, %1, %2, %3}" AFTER ::"r"(x), "r"(y), "r"(place.at[2]),     \
                 "r"(place.at[3]), "r"(0), __VA_ARGS__                                                             \
                 : "memory");                                                                                      \
  if constexpr (N == 5)                                                                                            \
    asm volatile("cp.async.bulk.tensor.5d" BEFORE "{%0, %1, %2, %3, %4}" AFTER ::"r"(x), "r"(y), "r"(place.at[2]), \
                 "r"(place.at[3]), "r"(place.at[4]), __VA_ARGS__                                                   \
                 : "memory");

// SHARERS blocks, APART in the cluster, each fetch a share of the lines for them all.
template <class Format, int SHARERS, int APART, int N, class S>
INLINE void fetch(S tile, unsigned full, const TensorMap& map, Place<N> place) {
  const unsigned rank = blockIdx.x % CLUSTER, share = rank / APART % SHARERS, line = share * (S::LINES / SHARERS);
  unsigned short blocks = 0;
  UNROLLED for (int each = 0; each < SHARERS; each++) blocks |= 1 << (rank + (each - share) * APART);
  UNROLLED for (int byte = 0; byte < S::LENGTH; byte += S::WIDTH) {
    const unsigned to = tile.address + S::plain(line, byte);
    const int x = place.at[0] + byte / int(sizeof(typename Format::Word)), y = place.at[1] + line;
    if constexpr (SHARERS == 1) {
      TMA(".shared::cluster.global.mbarrier::complete_tx::bytes [%5], [%6, ", "], [%7];", "r"(to), "l"(&map), "r"(full))
    } else {
      TMA(".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%5], [%6, ", "], [%7], %8;",
          "r"(to), "l"(&map), "r"(full), "h"(blocks))
    }
  }
}

// Each warp sends its own 16 rows, a panel at a time, through its own DEPTH buffers from `memory` on.
template <int DEPTH> struct Outbox {
  unsigned memory, head = 0;

  template <class Format, int R, int C, int WIDTH, int N, class F>
  INLINE void store(const TensorMap& map, Place<N> place, F value) {
    UNROLLED for (int slab = 0; slab < R / 2; slab++) UNROLLED for (int first = 0; first < C; first += WIDTH / 8) {
      const Packed<Format, 2, WIDTH / 8> words(EACH { return value(2 * slab + r, first + c); });
      const Shared<16, WIDTH, WIDTH> buffer{memory + head * 2048};
      if (++head == DEPTH) head = 0;
      asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(DEPTH - 1) : "memory");
      __syncwarp();
      UNROLLED for (int i = 0; i < WIDTH / 16; i += 2) asm volatile(
          "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
              buffer.swizzled(lane() % 16, 16 * (i + lane() / 16))),
          "r"(words.at[0][i]), "r"(words.at[1][i]), "r"(words.at[0][i + 1]), "r"(words.at[1][i + 1]) : "memory");
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      if (elected()) {
        const int x = place.at[0] + 4 * first, y = place.at[1] + slab * 16 * WARPS_DOWN;
        TMA(".global.shared::cta.bulk_group [%5, ", "], [%6];", "l"(&map), "r"(buffer.address))
        asm volatile("cp.async.bulk.commit_group;" ::: "memory");
      }
    }
  }
  INLINE void drain() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
};

// The compiler may move no use of these registers across this point.
template <int R, int C> INLINE void pin(Tile<float, R, C>& tile) {
  UNROLLED for (int c = 0; c < C; c++)
      UNROLLED for (int r = 0; r < R; r++) asm volatile("" : "+f"(tile.at[r][c])::"memory");
}

template <class Format, int R, int C> INLINE void pin(Packed<Format, R, C>& tile) {
  UNROLLED for (int c = 0; c < C / 2; c++)
      UNROLLED for (int r = 0; r < R; r++) asm volatile("" : "+r"(tile.at[r][c])::"memory");
}

// What one instruction takes: a slab, and a step of 32 bytes along K. For shared memory that is a descriptor, with the
// address, the distance between panels, that between eights of lines, and the swizzle.
template <bool ALONG_K, class S> INLINE unsigned long long piece(Operand<ALONG_K, S> x, int slab, int step) {
  constexpr unsigned high = 8 * S::WIDTH >> 4 | (S::WIDTH == 128 ? 1 : S::WIDTH == 64 ? 2 : 3) << 30;
  constexpr unsigned each = ALONG_K ? S::WIDTH : 2 * S::LINES, panels = ALONG_K ? 1 : S::LINES * S::WIDTH >> 4;
  const unsigned within = slab * 16 * WARPS_DOWN * each + (ALONG_K ? S::plain(0, 32 * step) : S::plain(16 * step, 0));
  const unsigned low = ((x.tile.address & 0x3ffff) + x.first * each >> 4 | panels << 16) + (within >> 4);
  return static_cast<unsigned long long>(high) << 32 | low;
}

template <class Format, int R, int C> INLINE uint4 piece(const Packed<Format, R, C>& x, int slab, int step) {
  return {x.at[2 * slab][2 * step], x.at[2 * slab + 1][2 * step], x.at[2 * slab][2 * step + 1],
          x.at[2 * slab + 1][2 * step + 1]};
}

// Starts d = a @ b, or with ADD d += a @ b, for a's slabs from `first` on. d is not to be read until `finish`.
template <class Instruction, int STEPS, bool ADD, int R, int C, class A, class B>
INLINE void multiply(Tile<float, R, C>& d, const A& a, B b, int first = 0) {
  if (ADD) pin(d);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLLED for (int step = 0; step < STEPS; step++) UNROLLED for (int slab = 0; slab < R / 2; slab++)
      Instruction::issue(d.at[2 * slab], d.at[2 * slab + 1], piece(a, first + slab, step), piece(b, 0, step),
                         ADD || step);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last LEFT products. The assembler would move the wait ahead of work that is to be OVERLAPPED,
// but it moves nothing across a loop, and cannot tell that this one runs once.
template <int LEFT, bool OVERLAPPED = false, class... Results> INLINE void finish(Results&... results) {
  if constexpr (OVERLAPPED)
    asm volatile(R"({
      .reg .pred p;
      .reg .u32 one;
      mov.u32 one, %%nctaid.y;
      setp.ne.u32 p, one, 1;
    AGAIN:
      wgmma.wait_group.sync.aligned %0;
      @p bra.uni AGAIN;
    })" ::"n"(LEFT)
                 : "memory");
  else asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
  (pin(results), ...);
}

// One slab of total = before + part.
template <int R, int C, class Before>
INLINE void promote(Tile<float, R, C>& total, const Before& before, const Tile<float, 2, C>& part, int slab) {
  UNROLLED for (int c = 0; c < C; c++) UNROLLED for (int r = 0; r < 2; r++) {
    total.at[2 * slab + r][c] = before(2 * slab + r, c) + part(r, c);
    asm volatile("" : "+f"(total.at[2 * slab + r][c])::"memory");
  }
}
