// Kernels around one matrix instruction, for CUDA and HIP alike. The generated text before this defines:
//   Word, and A, B and D      a register, and how many of them each lane gives to each operand
//   LANES, THREAD, BLOCK      the lanes that issue one instruction together, and where this one is
//   stage(b)                  puts B where the instruction reads it
//   issue(a, b, d)            d += a b, between begin() and end(d)
//   ROWS, COLUMNS, SUMS, VARY how a loop keeps the unit busy
//   HALF, FMAS                threads that give each scheduler one warp; FMAs in a turn

struct Arguments {
  const Word *a, *b;
  Word* d;
  long long turns, fma_turns, half_load, signs;
};

template <int N> DEVICE void load(Word (&x)[N], const Word* from) {
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = from[i];
}

// Registers come from memory and go back as they are, so the kernel knows nothing of layouts.
KERNEL void once(Arguments x) {
  const long long lane = (long long)BLOCK * LANES + THREAD;
  Word a[A], b[B], d[D];
  load(a, x.a + lane * A), load(d, x.d + lane * D);
  stage(b, x.b, BLOCK);
  begin(), issue(a, b, d), end(d);
  for (int i = 0; i < D; ++i) x.d[lane * D + i] = d[i];
}

DEVICE void repeat_instruction(Arguments x, Word (&b)[COLUMNS][B]) {
  Word a[ROWS][A], d[ROWS][COLUMNS][D] = {};
#pragma unroll
  for (int i = 0; i < ROWS; ++i) load(a[i], x.a + (i * LANES + THREAD % LANES) * A);
#pragma unroll 1
  for (unsigned turn = 0; turn < unsigned(x.turns); ++turn) {
    begin();
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) issue(a[i / COLUMNS], b[i % COLUMNS], d[i / COLUMNS % SUMS][i % COLUMNS]);
    end(d[0][0]);
    // With operands that stand still, a compiler lifts the work of an emulated instruction out of the loop.
    const Word flip = VARY ? Word(x.signs) & Word(turn * 0x9e3779b97f4a7c15ull) : 0;
#pragma unroll
    for (int i = 0; i < ROWS * A; ++i) a[i / A][i % A] ^= flip;
#pragma unroll
    for (int i = 0; i < COLUMNS * B; ++i) b[i / B][i % B] ^= flip;
  }
  Word all = 0;
#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS * D; ++i) all ^= d[i / D / COLUMNS][i / D % COLUMNS][i % D];
  x.d[BLOCK * 2 * HALF + THREAD] = all;
}

// Each FMA waits for the last one of its chain. Sixteen chains fill the ordinary cores, and two leave room.
template <int CHAINS> DEVICE void repeat_fma(Arguments x) {
  float sums[CHAINS];
  const float factor = 0.75f + THREAD * 0x1p-11f, term = 0.3f * THREAD;
#pragma unroll
  for (int i = 0; i < CHAINS; ++i) sums[i] = i;
#pragma unroll 1
  for (unsigned turn = 0; turn < unsigned(x.fma_turns); ++turn) {
#pragma unroll
    for (int i = 0; i < FMAS; ++i) sums[i % CHAINS] = FMA(sums[i % CHAINS], -factor, term);
  }
#pragma unroll
  for (int i = 1; i < CHAINS; ++i) sums[0] += sums[i];
  x.d[BLOCK * 2 * HALF + THREAD] = Word(sums[0]);
}

// The first half of a block issues the instruction, and the second half FMAs.
KERNEL void loop(Arguments x) {
  Word b[COLUMNS][B];
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) stage(b[i], x.b, i);
  if (UNIFORM(THREAD / HALF) == 0) repeat_instruction(x, b);
  else if (x.half_load) repeat_fma<2>(x);
  else repeat_fma<16>(x);
}
