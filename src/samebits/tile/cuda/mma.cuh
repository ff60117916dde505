// sm_80 and later: every thread fetches tiles by cp.async, and each warp multiplies its part by mma.sync.

#include "tiles.cuh"

// The place is the tile's corner. An aligned array's lines are whole pieces of 16 bytes.
template <int THREADS, class S, class Format, int N, int UNIT>
INLINE void fetch(S tile, const Array<Format, N, UNIT>& array, Place<N> corner) {
  constexpr int PIECES = S::LENGTH / 16, ACROSS = 2 * N - 3 - UNIT;
  UNROLLED for (int first = 0; first < S::LINES * PIECES; first += THREADS) {
    const unsigned piece = first + threadIdx.x, line = piece / PIECES, byte = piece % PIECES * 16;
    Place<N> place = corner;
    place.at[ACROSS] += line, place.at[UNIT] += byte / sizeof(typename Format::Word);
    const bool inside = array.has(place);
    if (first + THREADS <= S::LINES * PIECES || line < S::LINES)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(tile.swizzled(line, byte)), "l"(inside ? array.address(place) : array.data), "r"(inside ? 16 : 0) : "memory");
  }
}

INLINE void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// All but the last LEFT commits have arrived, and every warp is done with what it read before.
template <int LEFT>
INLINE void receive() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory");
  __syncthreads();
}

// 16 rows of a or columns of b, and a step of 32 bytes along K: the low and high eights of its first half, then its second.
template <bool ALONG_K, class S>
INLINE uint4 piece(Operand<ALONG_K, S> x, int offset, int step) {
  uint4 found;
  const int first = x.first + offset;
  if constexpr (ALONG_K)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(found.x), "=r"(found.y), "=r"(found.z), "=r"(found.w)
                 : "r"(x.tile.swizzled(first + lane() % 16, 32 * step + lane() / 16 * 16)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(found.x), "=r"(found.y), "=r"(found.z), "=r"(found.w)
                 : "r"(x.tile.swizzled(16 * step + lane() / 16 * 8 + lane() % 8, 2 * (first + (lane() & 8)))) : "memory");
  return found;
}

template <class Format, int R, int C>
INLINE uint4 piece(const Packed<Format, R, C>& x, int offset, int step) {
  const int r = offset / (8 * WARPS_DOWN);
  return {x.at[r][2 * step], x.at[r + 1][2 * step], x.at[r][2 * step + 1], x.at[r + 1][2 * step + 1]};
}

// d += a @ b
template <class Instruction, int STEPS, int R, int C, class A, class B>
INLINE void multiply(Tile<float, R, C>& d, const A& a, B b) {
  UNROLLED for (int step = 0; step < STEPS; step++) {
    uint4 left[R / 2];
    UNROLLED for (int r = 0; r < R; r += 2) left[r / 2] = piece(a, r * 8 * WARPS_DOWN, step);
    UNROLLED for (int c = 0; c < C; c += 4) {
      const uint4 right = piece(b, 4 * c, step);
      UNROLLED for (int r = 0; r < R; r += 2) {
        Instruction::issue(d.at[r] + c, d.at[r + 1] + c, left[r / 2], right.x, right.z);
        Instruction::issue(d.at[r] + c + 2, d.at[r + 1] + c + 2, left[r / 2], right.y, right.w);
      }
    }
  }
}
