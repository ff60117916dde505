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
static std::vector<int64_t> numbers(int64_t count) {
  std::vector<int64_t> list(count);
  for (int64_t& x : list) x = number();
  return list;
}

static Format format() { return read_format(numbers(format_fields).data()); }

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
    std::vector<char> a, b, d, c, bias, a_factor, b_factor, a_scales, b_scales;
    const auto optional = [](std::vector<char>& bytes) {
      return small() ? std::optional(operand(bytes)) : std::nullopt;
    };
    const Unit unit = read_unit(numbers(unit_fields).data());
    const std::vector<int64_t> order = numbers(number());
    const std::vector<int64_t> actions = numbers(number()), terms = numbers(number());
    const Schedule schedule{reinterpret_cast<const Action*>(actions.data()), int64_t(actions.size() / 2),
                            terms.empty() ? nullptr : terms.data(), small()};
    Job job({unit,
             {order.begin(), order.end()},
             {number()},
             number(),
             number(),
             number(),
             operand(a),
             operand(b),
             operand(d),
             optional(c),
             optional(bias),
             optional(a_factor),
             optional(b_factor),
             optional(a_scales),
             optional(b_scales),
             schedule,
             small() != 0},
            kernels, 2);
    std::thread helper([&] { job.work(); });
    job.work();
    helper.join();
    std::fwrite(d.data(), 1, d.size(), stdout);
  }
}
