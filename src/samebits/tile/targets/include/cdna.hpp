// CDNA3 and CDNA4: waves copy tiles straight into shared memory, and multiply them by 16 x 16 MFMA instructions.
// The two schedules are HipKittens' (arXiv 2511.08083). The kernel defines THREADS, SHARED_BYTES and COPY_BYTES too.

#include "amdgcn.hpp"
#include "scalars.hpp"

struct e4m3 {
  using Word = unsigned char;
};
using e5m2 = e4m3;
using e4m3fnuz = e4m3;
using e5m2fnuz = e4m3;

template <class Format> INLINE auto pair(float x, float y) {
  if constexpr (sizeof(typename Format::Word) == 4) return Words<2>{Format::word(x), Format::word(y)};
  else return Format::word(x) | unsigned(Format::word(y)) << 16;
}

// Each product is issued as its transpose, b.T @ a.T. A thread then has one row of each slab of 16, and four columns
// of every sixteen, which is also how the instruction takes an operand.

INLINE int lane() { return thread_index() % 64; }
#ifdef LONG_ROWS  // each half of a wave then holds whole rows, and a thread eight columns of every 256
#define row_of(r) ((r) * 2 * WARPS_DOWN + own_lane / 32)
#define column_of(c) ((c) / 8 * 256 + (c) % 8 + own_lane % 32 * 8)
INLINE float along_row(float x, int apart) { return from_bits(from_lane(to_bits(x), lane() ^ apart)); }
#else
#define row_of(r) ((r) * 16 * WARPS_DOWN + own_lane % 16)
#define column_of(c) ((c) / 4 * 16 + (c) % 4 + own_lane / 16 * 4)
INLINE float along_row(float x, int apart) { return from_bits(from_lane(to_bits(x), lane() ^ 16 * apart)); }
#endif

// With no branch, or each read would be awaited before the next starts.
#define READ_IF(inside, address) read_global(inside ? address : (decltype(address))zeros())

#include "tiles.hpp"

// A tile is LINES runs of LENGTH bytes, cut into panels WIDTH bytes wide. `Swizzle::of` moves an address within its
// line, undoes itself, and repeats every PERIOD lines.
template <int LINES_, int LENGTH_, int WIDTH_, class Swizzle> struct Shared {
  static constexpr int LINES = LINES_, LENGTH = LENGTH_, WIDTH = WIDTH_, PERIOD = Swizzle::PERIOD;
  unsigned address;

  // The line is in two parts, the first of which the wave shares, so that most of it becomes a constant offset.
  static INLINE unsigned moved(unsigned first, unsigned line, unsigned byte) {
    return Swizzle::of((first % PERIOD + line) * WIDTH + byte) % WIDTH;
  }
  INLINE unsigned at(unsigned first, unsigned line, unsigned byte) const {
    return address + (byte / WIDTH * LINES + first + line) * WIDTH + moved(first, line, byte % WIDTH);
  }
};

// A tile on its way. Copies land in lane order, so each lane fetches the piece that the swizzle puts in its place.
template <class S, class Format, int N, int UNIT> struct Transfer {
  static constexpr int PIECES = S::WIDTH / COPY_BYTES, AT_ONCE = THREADS / PIECES, ACROSS = 2 * N - 3 - UNIT,
                       WORD = sizeof(typename Format::Word), PANELS = S::LENGTH / S::WIDTH,
                       COPIES = (S::LINES + AT_ONCE - 1) / AT_ONCE * PANELS;
  const S tile;
  const Array<Format, N, UNIT>& array;
  const Place<N> corner;
  const unsigned thread = afresh(thread_index()), line = thread / PIECES;
  mutable const typename Format::Word* start = array.address(corner) + line * array.stride[ACROSS];

  // Shares come in order.
  INLINE void issue(int share = 0, int shares = 1) const {
    const unsigned wave = uniform(thread / 64);
    UNROLLED for (int copy = share * COPIES / shares; copy < (share + 1) * COPIES / shares; copy++) {
      const int down = copy / PANELS * AT_ONCE, panel = copy % PANELS;
      const int along = (panel * S::WIDTH + S::moved(down, line, thread % PIECES * COPY_BYTES)) / WORD;
      Place<N> place = corner;
      place.at[ACROSS] += down + line, place.at[UNIT] += along;
      if (down && !panel) start = afresh(start) + AT_ONCE * array.stride[ACROSS];
      if (down + AT_ONCE <= S::LINES || down + line < S::LINES)
        copy_to_shared<COPY_BYTES>(array.has(place) ? start + along : zeros(),
                                   tile.address + (panel * S::LINES + down) * S::WIDTH + wave * 64 * COPY_BYTES);
    }
  }
};

template <class S, class Format, int N, int UNIT>
INLINE Transfer<S, Format, N, UNIT> transfer(S tile, const Array<Format, N, UNIT>& array, Place<N> corner) {
  return {tile, array, corner};
}

// Ends a stretch that reads shared memory. All but the last LEFT copies of every wave have then arrived.
template <int LEFT = 63> INLINE void receive() {
  keep_order();
  await<LEFT>();
  barrier();
}

// 16 rows of a or columns of b, and one instruction's K. A lane has WORDS registers of neighbouring terms. Reads
// across the lines take too many addresses to keep, so those come from a `fresh` copy of the thread's index.
template <int WORDS, bool ALONG_K, class S>
INLINE Words<WORDS> piece(Operand<ALONG_K, S> x, int offset, int step, unsigned fresh) {
  const unsigned own = ALONG_K ? lane() : fresh % 64, index = own % 16, quarter = own / 16, first = x.first + offset;
  Words<WORDS> found;
  if constexpr (ALONG_K) {
    found = read_words<WORDS>(x.tile.at(first / 16 * 16, index, (4 * step + quarter) * 4 * WORDS));
  } else if constexpr (COPY_BYTES == 16) {
    UNROLLED for (int i = 0; i < WORDS; i += 2) {
      const int line = 2 * (WORDS * quarter + i) + index / 4;
      const Words<2> four = read_transposed(x.tile.at(8 * WORDS * step, line, 2 * first + index % 4 * 8));
      found.at[i] = four.at[0], found.at[i + 1] = four.at[1];
    }
  } else {
    UNROLLED for (int i = 0; i < WORDS; i++) {
      const int top = 8 * WORDS * step, line = 2 * (WORDS * quarter + i), byte = 2 * (first + index);
      found.at[i] = read_short(x.tile.at(top, line, byte)) | read_short(x.tile.at(top, line + 1, byte)) << 16;
    }
  }
  return found;
}

// For a K of 32, two runs of four columns become one of eight, so the terms stay in ascending order.
template <int WORDS, class Format, int R, int C>
INLINE Words<WORDS> piece(const Packed<Format, R, C>& x, int offset, int step, unsigned) {
  Words<WORDS> found;
  UNROLLED for (int i = 0; i < WORDS; i++) found.at[i] = x.at[offset / (16 * WARPS_DOWN)][WORDS * step + i];
  if constexpr (WORDS == 4) {
    UNROLLED for (int i = 0; i < 2; i++) {
      swap_lanes<32>(found.at[i], found.at[i + 2]);
      swap_lanes<16>(found.at[i], found.at[i + 2]);
    }
  }
  return found;
}

// Ping-pong. Of a SIMD's two waves, one is a barrier behind the other, so it reads while the other multiplies.

template <class Instruction, int STEPS, int R, int C> struct Pieces {
  Words<Instruction::WORDS> left[STEPS][R], right[STEPS][C / 4];

  template <class A, class B> INLINE Pieces(const A& a, B b, int first) {
    constexpr int WORDS = Instruction::WORDS;
    const unsigned fresh = afresh(thread_index());
    UNROLLED for (int step = 0; step < STEPS; step++) {
      UNROLLED for (int r = 0; r < R; r++) left[step][r] = piece<WORDS>(a, 16 * WARPS_DOWN * r, first + step, fresh);
      UNROLLED for (int c = 0; c < C / 4; c++) right[step][c] = piece<WORDS>(b, 16 * c, first + step, fresh);
    }
  }
};

template <class Instruction, int STEPS, int R, int C>
INLINE void multiply(Tile<float, R, C>& d, const Pieces<Instruction, STEPS, R, C>& x) {
  priority<1>();
  UNROLLED for (int step = 0; step < STEPS; step++) UNROLLED for (int c = 0; c < C / 4; c++)
      UNROLLED for (int r = 0; r < R; r++) Instruction::issue(d.at[r] + 4 * c, x.left[step][r], x.right[step][c]);
  priority<0>();
}

// Interleave. A SIMD's one wave reads the pieces that it needs next between the products of those that it has, and
// starts its copies between the first half of them.
template <class Instruction, int STEPS, int R, int C, class A, class B, class... Transfers>
INLINE void interleave(Tile<float, R, C>& d, const A& a, B b, const Transfers&... transfers) {
  constexpr int WORDS = Instruction::WORDS, ACROSS = C / 4, TURNS = STEPS * ACROSS, EARLY = (TURNS + 1) / 2;
  const unsigned fresh = afresh(thread_index());
  Words<WORDS> left[STEPS][R], right[TURNS];
  UNROLLED for (int r = 0; r < R; r++) left[0][r] = piece<WORDS>(a, 16 * WARPS_DOWN * r, 0, fresh);
  right[0] = piece<WORDS>(b, 0, 0, fresh);
  UNROLLED for (int turn = 0; turn < TURNS; turn++) {
    const int step = turn / ACROSS, c = turn % ACROSS, next = turn + 1;
    if (next < TURNS) right[next] = piece<WORDS>(b, next % ACROSS * 16, next / ACROSS, fresh);
    UNROLLED for (int r = 0; r < R; r++) if (step + 1 < STEPS && r * ACROSS / R == c) left[step + 1][r] =
        piece<WORDS>(a, 16 * WARPS_DOWN * r, step + 1, fresh);
    if (turn < EARLY) (transfers.issue(turn, EARLY), ...);
    keep_order();
    UNROLLED for (int r = 0; r < R; r++) Instruction::issue(d.at[r] + 4 * c, left[step][r], right[turn]);
    keep_order();
  }
}
