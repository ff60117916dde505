// The engine without Python: `standalone BUILD` reads products from standard input, as
// test_standalone.py writes them, and writes each result's codes to standard output.
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "builds.hpp"
#include "job.hpp"

using namespace samebits;

static int64_t number() {
  int64_t x;
  if (std::fread(&x, sizeof x, 1, stdin) != 1) std::exit(std::feof(stdin) ? 0 : 1);
  return x;
}

static int small() { return int(number()); }
static Format format() { return {small(), small(), small(), small(), Specials(small()), number()}; }

// Each array has an allocation of its exact size, so that a sanitizer sees any read past its end.
static Operand operand(std::vector<char>& bytes) {
  Operand x{{nullptr, number(), number(), small()}, {number()}, format()};
  bytes.resize(number());
  if (std::fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) std::exit(1);
  x.first.data = bytes.data() + number();
  return x;
}

int main(int, char** arguments) {
  const Kernels& kernels = build_named(arguments[1]);
  for (;;) {
    std::vector<char> a, b, c, bias, d;
    const Unit unit{{small(), small(), small(), small(), Rounding(small())}, format(), format(), format(), small(), small()};
    Job job({unit, {number()}, number(), number(), number(), operand(a), operand(b), operand(d), operand(c),
             small() ? std::optional(operand(bias)) : std::nullopt, small() != 0},
            kernels, 2);
    std::thread helper([&] { job.work(); });
    job.work();
    helper.join();
    std::fwrite(d.data(), 1, d.size(), stdout);
  }
}
