// The Python binding of formulas, reduction trees and random words. Arrays arrive as unsigned codes.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <numeric>

#include "builds.hpp"
#include "philox.hpp"
#include "prepared.hpp"

namespace nb = nanobind;

namespace samebits {
namespace {

using Codes = nb::ndarray<nb::ro, nb::device::cpu>;
using Typed = std::pair<Codes, int>;
template <class T, int columns>
using Rows = nb::ndarray<const T, nb::shape<-1, columns>, nb::c_contig, nb::device::cpu>;
template <class T> using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

Element element(const Typed& x) {
  require(0 <= x.second && x.second <= 2 && x.first.itemsize() == (x.second ? 2 : 4), "an array has the wrong type");
  return Element(x.second);
}

struct alignas(max_vector_bytes) Line {
  uint32_t words[max_lanes];
};

// Broadcasts the arrays to the last one's shape. Their axes are put in its memory's order, and merged where all allow.
std::vector<Strided> broadcast(const std::vector<Typed>& given, Evaluation& e) {
  const Codes& result = given.back().first;
  const int rank = int(result.ndim());
  require(rank <= max_axes, "an array has too many axes");
  std::vector<int> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int i, int j) { return std::abs(result.stride(i)) < std::abs(result.stride(j)); });

  std::vector<Strided> arrays;
  for (const Typed& x : given) {
    require(int(x.first.ndim()) <= rank, "the arrays do not broadcast to the result");
    arrays.push_back({static_cast<char*>(const_cast<void*>(x.first.data())), element(x), {}});
  }
  e.axes = 0;
  for (const int axis : order) {
    const int64_t size = result.shape(axis);
    bool merges = e.axes > 0;
    for (size_t i = 0; i < given.size(); ++i) {
      const Codes& x = given[i].first;
      const int own = axis - (rank - int(x.ndim()));
      const bool repeats = own < 0 || x.shape(own) == 1;
      require(repeats || int64_t(x.shape(own)) == size, "the arrays do not broadcast to the result");
      int64_t* strides = arrays[i].strides;
      strides[e.axes] = repeats ? 0 : x.stride(own) * int64_t(x.itemsize());
      merges = merges && strides[e.axes] == strides[e.axes - 1] * e.shape[e.axes - 1];
    }
    if (merges) e.shape[e.axes - 1] *= size;
    else if (size != 1) e.shape[e.axes++] = size;
  }
  if (e.axes == 0) e.shape[e.axes++] = 1;
  return arrays;
}

using Tables = std::vector<std::pair<Vector<int32_t>, Vector<int8_t>>>;

// scalar/formulas.py wrote the program, so the registers, arrays, parameters and tables that it names exist.
class Formula {
 public:
  Formula(Rows<int32_t, 5> program, int registers, const std::vector<Typed>& given, std::vector<float> parameters,
          const Tables& tables, const std::string& build)
      : program_(program),
        registers_(registers),
        parameters_(std::move(parameters)),
        kept_(tables),
        kernels_(build_named(build)) {
    require(!given.empty(), "a formula needs a result");
    arrays = broadcast(given, shaped_);
    size = given.back().first.size();
    for (const auto& [bases, offsets] : tables) {
      const size_t count = offsets.size();
      require(count >= 32 && !(count & (count - 1)) && bases.size() == count / 32, "a table has the wrong size");
      tables_.push_back({bases.data(), offsets.data(), uint32_t(count)});
    }
  }

  void run(const std::vector<Strided>& at, int64_t first, int64_t end) const {
    const std::unique_ptr<Line[]> memory(new Line[size_t(registers_) * register_words / max_lanes]());
    Evaluation e = shaped_;
    e.program = reinterpret_cast<const Instruction*>(program_.data());
    e.instructions = int(program_.shape(0));
    e.arrays = at.data(), e.parameters = parameters_.data(), e.tables = tables_.data(), e.registers = memory[0].words;
    kernels_.evaluate(e, first, end);
  }

  std::vector<Strided> arrays;
  int64_t size;

 private:
  Rows<int32_t, 5> program_;
  int registers_;
  std::vector<float> parameters_;
  Tables kept_;
  std::vector<Table> tables_;
  const Kernels& kernels_;
  Evaluation shaped_{};
};

void evaluate(Rows<int32_t, 5> program, int registers, const std::vector<Typed>& given, std::vector<float> parameters,
              const Tables& tables, const std::string& build, int64_t first, int64_t end) {
  const Formula formula(program, registers, given, std::move(parameters), tables, build);
  require(0 <= first && end <= formula.size, "the elements are out of range");
  const nb::gil_scoped_release released;
  formula.run(formula.arrays, first, end);
}

Prepared prepare_formula(Rows<int32_t, 5> program, int registers, const std::vector<Typed>& given,
                         std::vector<float> parameters, const Tables& tables, const std::string& build) {
  const Formula formula(program, registers, given, std::move(parameters), tables, build);
  return {given.size(), [formula](char* const* addresses) {
            std::vector<Strided> arrays = formula.arrays;
            for (Strided& x : arrays) x.data = *addresses++;
            formula.run(arrays, 0, formula.size);
          }};
}

using Sums = nb::ndarray<float, nb::ndim<3>, nb::c_contig, nb::device::cpu>;

// reductions/tree.py has checked that the deals and merges stay within the slots.
Folding folding(int kind, const Typed& rows, Rows<int64_t, 5> deals, Rows<int32_t, 2> merges, int64_t slots,
                Sums results) {
  const Codes& x = rows.first;
  const int size = int(x.itemsize());
  require(x.ndim() == 2 && results.shape(0) == x.shape(0) && int64_t(results.shape(1)) <= slots &&
              int(results.shape(2)) == state_words(Fold(kind)),
          "the results have the wrong shape");
  Folding f{};
  f.fold = Fold(kind), f.element = element(rows), f.inputs = x.shape(1);
  f.rows = {static_cast<char*>(const_cast<void*>(x.data())), x.stride(0) * size, x.stride(1) * size, size};
  f.deals = reinterpret_cast<const Deal*>(deals.data());
  int64_t dealt = 0;
  for (size_t i = 0; i < deals.shape(0); ++i) dealt += f.deals[i].length;
  require(dealt == f.inputs, "the tree is for rows of another length");
  f.merges = reinterpret_cast<const Merge*>(merges.data());
  f.merge_count = merges.shape(0), f.slots = slots, f.result_count = int(results.shape(1)), f.results = results.data();
  return f;
}

void run_fold(const Kernels& kernels, Folding f, int64_t first, int64_t end) {
  const std::unique_ptr<Line[]> scratch(new Line[tree_window + f.slots * state_words(f.fold)]);
  f.scratch = scratch[0].words;
  kernels.fold(f, first, end);
}

void fold(int kind, const Typed& rows, Rows<int64_t, 5> deals, Rows<int32_t, 2> merges, int64_t slots, Sums results,
          const std::string& build, int64_t first, int64_t end) {
  const Folding f = folding(kind, rows, deals, merges, slots, results);
  require(0 <= first && end <= int64_t(results.shape(0)), "the rows are out of range");
  const Kernels& kernels = build_named(build);
  const nb::gil_scoped_release released;
  run_fold(kernels, f, first, end);
}

// Folds the first array, and then runs `last` from those results into the second.
Prepared prepare_fold(int kind, const Typed& rows, Rows<int64_t, 5> deals, Rows<int32_t, 2> merges, int64_t slots,
                      Sums results, const std::string& build, const Prepared& last) {
  require(last.arrays == 2, "the last step must take one array");
  return {2, [f = folding(kind, rows, deals, merges, slots, results), kernels = &build_named(build), last,
              count = int64_t(results.shape(0)), size = results.size(),
              kept = std::pair(deals, merges)](char* const* addresses) {
            std::vector<float> sums(size);
            Folding moved = f;
            moved.rows.data = addresses[0], moved.results = sums.data();
            run_fold(*kernels, moved, 0, count);
            char* const rest[] = {reinterpret_cast<char*>(sums.data()), addresses[1]};
            last.run(rest);
          }};
}

// Row i gets what thread `first_thread + i` draws at this count.
void random_words(uint64_t seed, uint64_t count, uint64_t first_thread,
                  nb::ndarray<uint32_t, nb::shape<-1, 4>, nb::c_contig, nb::device::cpu> words) {
  const nb::gil_scoped_release released;
  for (size_t row = 0; row < words.shape(0); ++row) philox(seed, count, first_thread + row, &words(row, 0));
}

// A NumPy array of unsigned integers that shares a DLPack tensor's memory. NumPy itself cannot import bf16 or fp8.
nb::ndarray<nb::numpy> words_of(Codes x) {
  const nb::dlpack::dtype word{uint8_t(nb::dlpack::dtype_code::UInt), x.dtype().bits, 1};
  const std::vector<size_t> shape(x.shape_ptr(), x.shape_ptr() + x.ndim());
  const nb::capsule owner(new Codes(x), [](void* kept) noexcept { delete static_cast<Codes*>(kept); });
  return {const_cast<void*>(x.data()), x.ndim(), shape.data(), owner, x.stride_ptr(), word};
}

}  // namespace

void bind_operators(nb::module_& m) {
  m.def("evaluate", evaluate);
  m.def("prepare_formula", prepare_formula);
  m.def("fold", fold);
  m.def("prepare_fold", prepare_fold);
  m.def("random_words", random_words);
  m.def("words_of", words_of);
}

}  // namespace samebits
