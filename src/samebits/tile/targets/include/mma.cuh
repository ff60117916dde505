// sm_80 and later: every thread fetches tiles by cp.async, and each warp multiplies its part by mma.sync.

#include "nvidia.cuh"

// Runs of eight columns are stored 16 bytes at a time. Such a piece lies wholly inside an aligned array, or outside.
template <int R, int C, class Format, int N, int UNIT, class Where, class F>
INLINE void store_runs(const Array<Format, N, UNIT>& array, Where place, F value) {
  constexpr int IN_A_WORD = 4 / sizeof(*array.data);
  UNROLLED for (int c = 0; c < C; c += 4 * IN_A_WORD) UNROLLED for (int r = 0; r < R; r++) {
    unsigned words[4];
    UNROLLED for (int i = 0; i < 4; i++) {
      if constexpr (IN_A_WORD == 1) words[i] = Format::word(value(r, c + i));
      else words[i] = pair<Format>(value(r, c + 2 * i), value(r, c + 2 * i + 1));
    }
    const uint4 piece{words[0], words[1], words[2], words[3]};
    if (array.has(place(r, c))) *reinterpret_cast<uint4*>(array.address(place(r, c))) = piece;
  }
}

// The values stay the same, but the compiler cannot tell.
template <class Format, int R, int C> INLINE void keep_packed(Packed<Format, R, C>& tile) {
  UNROLLED for (int c = 0; c < C / 2; c++) UNROLLED for (int r = 0; r < R; r++) asm volatile("" : "+r"(tile.at[r][c]));
}

// The place is the tile's corner. An aligned array's lines are whole pieces of 16 bytes.
template <int THREADS, class S, class Format, int N, int UNIT>
INLINE void fetch(S tile, const Array<Format, N, UNIT>& array, Place<N> corner) {
  constexpr int PIECES = S::WIDTH / 16, AT_ONCE = THREADS / PIECES, ACROSS = 2 * N - 3 - UNIT,
                WORD = sizeof(*array.data);
  unsigned thread;  // read afresh, or the compiler keeps every piece's address in registers through the loop
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  const unsigned line = thread / PIECES, byte = thread % PIECES * 16;
  corner.at[ACROSS] += line, corner.at[UNIT] += byte / WORD;
  const auto* start = array.address(corner);
  UNROLLED for (int down = 0; down < S::LINES; down += AT_ONCE)
      UNROLLED for (int along = 0; along < S::LENGTH; along += S::WIDTH) {
    Place<N> place = corner;
    place.at[ACROSS] += down, place.at[UNIT] += along / WORD;
    if (down + AT_ONCE <= S::LINES || down + line < S::LINES)  // with a size of 0, the address is not read
      asm volatile(
          "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(tile.swizzled(line + down, byte) + along * S::LINES),
          "l"(start + down * array.stride[ACROSS] + along / WORD), "r"(array.has(place) ? 16 : 0)
          : "memory");
  }
}

INLINE void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// All but the last LEFT commits have arrived, and every warp is done with what it read before.
template <int LEFT> INLINE void receive() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory");
  __syncthreads();
}

// 16 rows of a or columns of b, and a step of 32 bytes along K, as four quarters. a's go down first, and b's along K.
template <bool K_FIRST = false, bool ALONG_K, class S> INLINE uint4 piece(Operand<ALONG_K, S> x, int offset, int step) {
  uint4 found;
  const int low = lane() / 8 % 2, high = lane() / 16, half = K_FIRST ? low : high,
            first = x.first + 8 * (K_FIRST ? high : low);
  if constexpr (ALONG_K)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(found.x), "=r"(found.y), "=r"(found.z), "=r"(found.w)
                 : "r"(x.tile.swizzled(first + lane() % 8, 32 * step + 16 * half) + offset * S::WIDTH)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(found.x), "=r"(found.y), "=r"(found.z), "=r"(found.w)
                 : "r"(x.tile.swizzled(8 * half + lane() % 8, 2 * (first + offset)) + 16 * step * S::WIDTH)
                 : "memory");
  return found;
}

template <class Format, int R, int C> INLINE uint4 piece(const Packed<Format, R, C>& x, int offset, int step) {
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
      const uint4 right = piece<true>(b, 4 * c, step);
      UNROLLED for (int r = 0; r < R; r += 2) {
        Instruction::issue(d.at[r] + c, d.at[r + 1] + c, left[r / 2], right.x, right.y);
        Instruction::issue(d.at[r] + c + 2, d.at[r + 1] + c + 2, left[r / 2], right.z, right.w);
      }
    }
  }
}
