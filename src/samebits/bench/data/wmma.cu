// d = a @ b.T in fp16 as a first tutorial has it: load a step, wait, multiply, wait. Sizes are multiples of 128.

#include <mma.h>

using namespace nvcuda::wmma;
constexpr int SIDE = 128, DEPTH = 32, PITCH = DEPTH + 8;

extern "C" __global__ void __launch_bounds__(256) wmma_gemm(const half* a, const half* b, half* d, int n, int k) {
  extern __shared__ __align__(128) half shared[];
  half *left = shared, *right = shared + SIDE * PITCH;
  const size_t row = blockIdx.y * SIDE, column = blockIdx.x * SIDE;
  const int warp = threadIdx.x / 32, down = warp / 2 * 32, across = warp % 2 * 64;
  fragment<accumulator, 16, 16, 16, float> sums[2][4];
  for (auto& line : sums)
    for (auto& sum : line) fill_fragment(sum, 0);
  for (int first = 0; first < k; first += DEPTH) {
    for (int piece = threadIdx.x; piece < SIDE * DEPTH / 8; piece += 256) {
      const int line = piece / (DEPTH / 8), at = piece % (DEPTH / 8) * 8;
      *(uint4*)&left[line * PITCH + at] = *(const uint4*)&a[(row + line) * k + first + at];
      *(uint4*)&right[line * PITCH + at] = *(const uint4*)&b[(column + line) * k + first + at];
    }
    __syncthreads();
    for (int at = 0; at < DEPTH; at += 16) {
      fragment<matrix_a, 16, 16, 16, half, row_major> x[2];
      fragment<matrix_b, 16, 16, 16, half, col_major> y[4];
      for (int i = 0; i < 2; i++) load_matrix_sync(x[i], &left[(down + 16 * i) * PITCH + at], PITCH);
      for (int j = 0; j < 4; j++) load_matrix_sync(y[j], &right[(across + 16 * j) * PITCH + at], PITCH);
      for (int i = 0; i < 2; i++)
        for (int j = 0; j < 4; j++) mma_sync(sums[i][j], x[i], y[j], sums[i][j]);
    }
    __syncthreads();
  }
  float* own = reinterpret_cast<float*>(shared) + warp * 256;
#pragma unroll
  for (int part = 0; part < 8; part++) {
    store_matrix_sync(own, sums[part / 4][part % 4], 16, mem_row_major);
    __syncwarp();
    for (int e = threadIdx.x % 32; e < 256; e += 32)
      d[(row + down + part / 4 * 16 + e / 16) * n + column + across + part % 4 * 16 + e % 16] = __float2half_rn(own[e]);
    __syncwarp();
  }
}
