// Philox4x32-10, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
#pragma once

#include <cstdint>

namespace samebits {

// As in cuRAND, the key is the seed, and the counter has `count` as its low half and the thread as its high one.
inline void philox(uint64_t seed, uint64_t count, uint64_t thread, uint32_t* words) {
  uint32_t a = uint32_t(count), b = uint32_t(count >> 32), c = uint32_t(thread), d = uint32_t(thread >> 32);
  uint32_t low_key = uint32_t(seed), high_key = uint32_t(seed >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t of_a = uint64_t(0xD2511F53) * a, of_c = uint64_t(0xCD9E8D57) * c;
    a = uint32_t(of_c >> 32) ^ b ^ low_key, b = uint32_t(of_c);
    c = uint32_t(of_a >> 32) ^ d ^ high_key, d = uint32_t(of_a);
    low_key += 0x9E3779B9, high_key += 0xBB67AE85;
  }
  words[0] = a, words[1] = b, words[2] = c, words[3] = d;
}

}  // namespace samebits
