// Rounds a contiguous array to nearest even. engines/cuda.py defines the two formats.
#include "scalar.cuh"

namespace samebits {

struct Cast {
  const char* from;
  char* to;
  int64_t count;
};

extern "C" __global__ void cast(const Cast x) {
  constexpr Format from = format_of(FROM_FIELDS), to = format_of(TO_FIELDS);
  for (int64_t i = first_index(); i < x.count; i += all_threads())
    store_value(to, false, x.to + i * word_size(to), load_value(from, x.from + i * word_size(from)));
}

}  // namespace samebits
