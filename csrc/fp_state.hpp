// The thread's floating-point state: set for a scope, then put back, status flags included.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#include <cfenv>
#endif

#include "arithmetic/types.hpp"

namespace samebits {
namespace {  // each kernel build keeps its own copy

// Subnormals kept, no traps, and the given rounding. No CPU has ties away: that sets ties to even.
class FpState {
 public:
  FpState(const FpState&) = delete;
  FpState& operator=(const FpState&) = delete;

#if defined(__x86_64__)
  explicit FpState(Rounding rounding = Rounding::nearest_even) : saved_(_mm_getcsr()) {
    constexpr unsigned modes[] = {0, 0, 3, 2, 1};
    write(0x1f80 | modes[int(rounding)] << 13);
  }
  ~FpState() { write(saved_); }

  // Whether any result stored since this state was set had to be rounded.
  bool inexact() const {
    unsigned csr;
    asm volatile("stmxcsr %0" : "=m"(csr) : : "memory");
    return csr & 0x20;
  }

 private:
  static void write(unsigned csr) { asm volatile("ldmxcsr %0" : : "m"(csr) : "memory"); }
  unsigned saved_;

#elif defined(__aarch64__)
  explicit FpState(Rounding rounding = Rounding::nearest_even) {
    constexpr uint64_t modes[] = {0, 0, 3, 1, 2};
    asm volatile("mrs %0, fpcr\n mrs %1, fpsr" : "=r"(control_), "=r"(status_) : : "memory");
    asm volatile("msr fpcr, %0\n msr fpsr, xzr" : : "r"(modes[int(rounding)] << 22) : "memory");
  }
  ~FpState() { asm volatile("msr fpcr, %0\n msr fpsr, %1" : : "r"(control_), "r"(status_) : "memory"); }

  bool inexact() const {
    uint64_t status;
    asm volatile("mrs %0, fpsr" : "=r"(status) : : "memory");
    return status & 0x10;
  }

 private:
  uint64_t control_, status_;

#else
  explicit FpState(Rounding rounding = Rounding::nearest_even) {
    constexpr int modes[] = {FE_TONEAREST, FE_TONEAREST, FE_TOWARDZERO, FE_UPWARD, FE_DOWNWARD};
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
    std::fesetround(modes[int(rounding)]);
  }
  ~FpState() { std::fesetenv(&saved_); }

  bool inexact() const { return std::fetestexcept(FE_INEXACT); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace
}  // namespace samebits
