// The Python binding. Arrays arrive as unsigned codes; the Python side has checked what they mean.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <future>
#include <tuple>

#include "builds.hpp"
#include "fp_state.hpp"
#include "job.hpp"
#include "prepared.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace samebits {
namespace {

using Codes = nb::ndarray<nb::ro, nb::device::cpu>;
using Numbers = std::vector<int64_t>;
using Coded = std::pair<Codes, Numbers>;
using Optional = std::optional<Coded>;
using Extras = std::array<Optional, 6>;
using Actions = nb::ndarray<const int64_t, nb::shape<-1, 2>, nb::c_contig, nb::device::cpu>;
using Terms = std::optional<nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>>;

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

Format format(const Numbers& fields) {
  require(fields.size() == format_fields, "not a format");
  return read_format(fields.data());
}

Operand operand(const Coded& coded, const Product& p, int64_t rows, int64_t columns) {
  const Codes& x = coded.first;
  const size_t axes = p.batch.size();
  const int size = int(x.itemsize());
  require(size <= 8 && x.ndim() == axes + 2 && std::equal(p.batch.begin(), p.batch.end(), x.shape_ptr()) &&
              x.shape_ptr()[axes] == rows && x.shape_ptr()[axes + 1] == columns,
          "the operands do not fit together");
  Operand result{
      {static_cast<char*>(const_cast<void*>(x.data())), x.stride(axes) * size, x.stride(axes + 1) * size, size},
      {},
      format(coded.second)};
  for (size_t axis = 0; axis < axes; ++axis) result.batch_strides.push_back(x.stride(axis) * size);
  return result;
}

Product product(const Numbers& unit, const std::vector<int>& order, const Coded& a, const Coded& b, const Coded& d,
                const Extras& extras, const Schedule& schedule, bool saturate) {
  const size_t ndim = d.first.ndim();
  require(unit.size() == unit_fields, "not a unit");
  require(ndim >= 2 && a.first.ndim() == ndim && d.first.size() > 0, "the result must be matrices, and not empty");
  const int64_t* shape = d.first.shape_ptr();
  Product p{};
  p.unit = read_unit(unit.data()), p.order = order, p.schedule = schedule, p.saturate = saturate;
  p.batch.assign(shape, shape + ndim - 2);
  p.m = shape[ndim - 2], p.n = shape[ndim - 1], p.k = a.first.shape_ptr()[ndim - 1];
  p.a = operand(a, p, p.m, p.k);
  p.b = operand(b, p, p.k, p.n);
  p.d = operand(d, p, p.m, p.n);
  auto extra = extras.begin();
  for (auto* x : {&p.c, &p.bias, &p.a_factor, &p.b_factor})
    if (const Optional& given = *extra++) *x = operand(*given, p, p.m, p.n);
  if (const int block = p.unit.scale_block) {
    p.a_scales = operand(extra[0].value(), p, p.m, (p.k + block - 1) / block);
    p.b_scales = operand(extra[1].value(), p, (p.k + block - 1) / block, p.n);
  }
  if (schedule.terms)
    require(std::all_of(schedule.terms, schedule.terms + schedule.depth(), [&](int64_t k) { return k < p.k; }),
            "the schedule is for another K");
  return p;
}

Schedule schedule(const Actions& actions, const Terms& terms, int height) {
  const Schedule s{reinterpret_cast<const Action*>(actions.data()), int64_t(actions.shape(0)),
                   terms ? terms->data() : nullptr, height};
  require(!terms || int64_t(terms->size()) == s.depth(), "the actions do not take the terms");
  return s;
}

// A job that keeps its arrays alive.
struct BoundJob : Job {
  BoundJob(const Numbers& unit, const std::vector<int>& order, Coded a, Coded b, Coded d, Extras extras,
           Actions actions, Terms terms, int height, bool saturate, const std::string& build, int threads)
      : Job(product(unit, order, a, b, d, extras, schedule(actions, terms, height), saturate), build_named(build),
            std::max(threads, 1)),
        arrays(a, b, d, extras, actions, terms) {}
  std::tuple<Coded, Coded, Coded, Extras, Actions, Terms> arrays;
};

// Works on the calling thread and on as many more as can be started, which is quicker here than from Python.
void work_together(Job& job, int threads) {
  std::vector<std::future<void>> helpers;
  try {
    while (int(helpers.size()) < threads - 1) helpers.push_back(std::async(std::launch::async, [&job] { job.work(); }));
  } catch (const std::system_error&) {  // the threads that did start share the work
  }
  job.work();
  for (std::future<void>& helper : helpers) helper.get();
}

// Its arrays are a, b, the bias if there is one, and d.
Prepared prepare_product(const Numbers& unit, const std::vector<int>& order, Coded a, Coded b, Coded d, Extras extras,
                         Actions actions, Terms terms, int height, bool saturate, const std::string& build,
                         int threads) {
  const Product p = product(unit, order, a, b, d, extras, schedule(actions, terms, height), saturate);
  require(!p.c && !p.a_factor && !p.b_factor && !p.a_scales, "a prepared product takes at most a bias");
  const Kernels* const kernels = &build_named(build);
  threads = std::max(threads, 1);
  return {p.bias ? 4u : 3u, [p, kernels, threads, kept = std::pair(actions, terms)](char* const* addresses) {
            Product moved = p;
            moved.a.first.data = *addresses++;
            moved.b.first.data = *addresses++;
            if (moved.bias) moved.bias->first.data = *addresses++;
            moved.d.first.data = *addresses;
            Job job(std::move(moved), *kernels, threads);
            work_together(job, int(std::min<int64_t>(threads, job.tasks())));
          }};
}

void run_prepared(const Prepared& prepared, const std::vector<uintptr_t>& numbers) {
  require(numbers.size() == prepared.arrays, "there must be one address for each array");
  std::vector<char*> addresses;
  for (const uintptr_t number : numbers) addresses.push_back(reinterpret_cast<char*>(number));
  const nb::gil_scoped_release released;
  const FpState state;
  prepared.run(addresses.data());
}

template <class Word>
void round_words(nb::ndarray<Word, nb::ndim<1>, nb::c_contig, nb::device::cpu> words, const Numbers& to, int rounding,
                 bool saturate, const std::string& build) {
  require(words.size() % max_lanes == 0 && words.size() <= INT32_MAX, "the words must be whole vectors");
  const Kernels& kernels = build_named(build);
  const nb::gil_scoped_release released;
  if constexpr (sizeof(Word) == 4)
    kernels.encode32(format(to), Rounding(rounding), saturate, words.data(), int(words.size()));
  else kernels.encode64(format(to), Rounding(rounding), saturate, words.data(), int(words.size()));
}

}  // namespace

void bind_operators(nb::module_&);
void bind_launch(nb::module_&);

}  // namespace samebits

NB_MODULE(_core, m) {
  using namespace samebits;
  nb::set_leak_warnings(false);  // daemon threads and caches may hold objects at exit

  nb::class_<BoundJob>(m, "Job")
      .def(nb::init<const Numbers&, const std::vector<int>&, Coded, Coded, Coded, Extras, Actions, Terms, int, bool,
                    const std::string&, int>(),
           "unit"_a, "order"_a, "a"_a, "b"_a, "d"_a, "extras"_a, "actions"_a, "terms"_a.none(), "height"_a,
           "saturate"_a, "build"_a, "threads"_a)
      .def_prop_ro("tasks", [](const BoundJob& job) { return job.tasks(); })
      .def(
          "work", [](BoundJob& job, int threads) { work_together(job, threads); }, "threads"_a = 1,
          nb::call_guard<nb::gil_scoped_release>())
      .def("cancel", [](BoundJob& job) { job.cancel(); });

  nb::class_<Prepared>(m, "Prepared").def("run", run_prepared);
  m.def("prepare_product", prepare_product, "unit"_a, "order"_a, "a"_a, "b"_a, "d"_a, "extras"_a, "actions"_a,
        "terms"_a.none(), "height"_a, "saturate"_a, "build"_a, "threads"_a);

  bind_operators(m);
  bind_launch(m);
  m.attr("MAX_LANES") = max_lanes;
  m.def("builds", [] {
    std::vector<std::string> names;
    for (const Kernels* build : usable_builds()) names.push_back(build->name);
    return names;
  });
  m.def("encode", round_words<uint32_t>, "words"_a.noconvert(), "format"_a, "rounding"_a, "saturate"_a, "build"_a);
  m.def("encode", round_words<uint64_t>, "words"_a.noconvert(), "format"_a, "rounding"_a, "saturate"_a, "build"_a);
  m.def("in_default_fp_state", [](nb::callable function) {
    const FpState state;
    return function();
  });
}
