// Runs one matrix instruction on each 64 x K by K x 8 tile. live.py defines ISSUE and the sizes.
#include <cstdint>

// a is (tiles, 64, K), b is (tiles, 8, K), and d, which starts as c, is (tiles, 64, 8).
extern "C" __global__ void run(const uint32_t* a_all, const uint32_t* b_all, uint32_t* d_all) {
  const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const size_t tile = blockIdx.x, row = tile * 64 + threadIdx.x / 32 * 16 + group;
  constexpr int per_row = D_WORDS / 2;
  uint32_t a[4] = {}, b[2] = {}, d[4] = {};
  for (int r = 0; r < K_WORDS / 2; ++r) a[r] = a_all[(row + r % 2 * 8) * K_WORDS + r / 2 * 4 + member];
  for (int r = 0; r < K_WORDS / 4; ++r) b[r] = b_all[(tile * 8 + group) * K_WORDS + r * 4 + member];
  const auto place = [&](int r) { return d_all + ((row + r / per_row * 8) * 4 + member) * per_row + r % per_row; };
  for (int r = 0; r < D_WORDS; ++r) d[r] = *place(r);

  // wgmma reads B from shared memory, as two unswizzled blocks of 8 columns by 16 bytes.
  __shared__ __align__(128) uint32_t shared[64];
  if (threadIdx.x < 32) shared[threadIdx.x] = b[0], shared[32 + threadIdx.x] = b[1];
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  const uint64_t descriptor = (__cvta_generic_to_shared(shared) & 0x3ffff) >> 4 | 8ull << 16 | 8ull << 32;

  asm volatile(ISSUE
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "l"(descriptor)
               : "memory");
  for (int r = 0; r < D_WORDS; ++r) *place(r) = d[r];
}
