// The kernel builds that this CPU can run.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.hpp"

namespace samebits {

extern const Kernels avx512, avx2, neon, baseline;

// Fastest first.
inline std::vector<const Kernels*> usable_builds() {
  std::vector<const Kernels*> builds;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    builds.push_back(&avx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) builds.push_back(&avx2);
#elif defined(__aarch64__)
  builds.push_back(&neon);
#endif
  builds.push_back(&baseline);
  return builds;
}

inline const Kernels& build_named(const std::string& name) {
  for (const Kernels* build : usable_builds())
    if (name == build->name) return *build;
  throw std::invalid_argument("this CPU cannot run the " + name + " build");
}

}  // namespace samebits
