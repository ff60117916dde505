// One warp reads shared memory at each row of addresses in turn, BYTES a lane. Each read waits for the one before.

extern "C" __global__ void read_banks(const int* addresses, long long* cycles, int count, int repeats) {
  __shared__ __align__(16) unsigned memory[1024];
  for (int word = threadIdx.x; word < 1024; word += 32) memory[word] = 0;
  __syncwarp();
  for (int pattern = 0; pattern < count; pattern++) {
    unsigned at = unsigned(__cvta_generic_to_shared(memory)) + addresses[32 * pattern + threadIdx.x];
    at = __shfl_sync(~0u, at, threadIdx.x);
    const long long start = clock64();
#pragma unroll 1
    for (int repeat = 0; repeat < repeats; repeat++) {
      uint4 got{};
      if (BYTES == 4) asm volatile("ld.volatile.shared.u32 %0, [%1];" : "=r"(got.x) : "r"(at) : "memory");
      if (BYTES == 8)
        asm volatile("ld.volatile.shared.v2.u32 {%0, %1}, [%2];" : "=r"(got.x), "=r"(got.y) : "r"(at) : "memory");
      if (BYTES == 16)
        asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(got.x), "=r"(got.y), "=r"(got.z), "=r"(got.w)
                     : "r"(at)
                     : "memory");
      at += got.x | got.y | got.z | got.w;
    }
    const long long taken = clock64() - start;
    if (threadIdx.x == 0) cycles[pattern] = at == ~0u ? 0 : taken;
  }
}
