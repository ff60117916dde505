// Starting a CUDA kernel again and again on arrays at new addresses. The driver's functions arrive as addresses, so
// this builds and loads with no part of CUDA.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

namespace nb = nanobind;

namespace samebits {
namespace {

template <class... Parameters> struct DriverFunction {
  uintptr_t address;
  int operator()(Parameters... arguments) const {
    return reinterpret_cast<int (*)(Parameters...)>(address)(arguments...);
  }
};

// CUlaunchAttribute and CUlaunchConfig, as CUDA 12 and later have them.
struct Attribute {
  int id;
  alignas(8) int value[16];
};

struct Configuration {
  unsigned grid[3], block[3], shared_bytes;
  uintptr_t stream;
  const Attribute* attributes;
  unsigned attribute_count;
};

// The kernel may start before the previous one in the stream has ended.
constexpr Attribute early_start{6, {1}};

// In the order of `_DRIVER_FUNCTIONS` in runtime/functions.py.
struct Driver {
  DriverFunction<int, const char**> error_name;
  DriverFunction<uintptr_t*> current_context;
  DriverFunction<uintptr_t> push_context;
  DriverFunction<uintptr_t*> pop_context;
  DriverFunction<void*, int, uint32_t, uintptr_t, const uint64_t*, const uint64_t*, const uint32_t*, const uint32_t*,
                 int, int, int, int>
      encode_map;
  DriverFunction<const Configuration*, uintptr_t, void**, void**> launch;

  void check(int status, const char* call) const {
    if (!status) return;
    const char* name = nullptr;
    error_name(status, &name);
    throw std::runtime_error(std::string(call) + " gave " + (name ? name : "an unknown error"));
  }
};

// Makes a context the current one for as long as it lives.
class InContext {
 public:
  InContext(const Driver& driver, uintptr_t context) : driver_(driver) {
    uintptr_t current = 0;
    driver.check(driver.current_context(&current), "cuCtxGetCurrent");
    is_pushed_ = current != context;
    if (is_pushed_) driver.check(driver.push_context(context), "cuCtxPushCurrent");
  }
  ~InContext() {
    uintptr_t popped;
    if (is_pushed_) driver_.pop_context(&popped);
  }

 private:
  const Driver& driver_;
  bool is_pushed_;
};

constexpr size_t max_axes = 5;

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// The fields of `MapLayout` in runtime/functions.py.
using MapLayout =
    std::tuple<size_t, int, std::vector<uint64_t>, std::vector<uint64_t>, std::vector<uint32_t>, int, int>;

// The kernel's parameters are its arrays, each of which starts with its address, and then its tensor maps.
class Launch {
 public:
  Launch(std::array<uintptr_t, 6> driver, uintptr_t context, uintptr_t function, unsigned blocks, unsigned threads,
         unsigned shared_bytes, bool is_early, const std::vector<nb::bytes>& arrays, std::vector<MapLayout> maps)
      : driver_{{driver[0]}, {driver[1]}, {driver[2]}, {driver[3]}, {driver[4]}, {driver[5]}},
        context_(context),
        function_(function),
        configuration_{{blocks, 1, 1}, {threads, 1, 1}, shared_bytes, 0, &early_start, is_early},
        maps_(std::move(maps)) {
    for (const nb::bytes& array : arrays) {
      if (!array.size() || array.size() % 8) throw std::invalid_argument("an array must be whole words of 8 bytes");
      starts_.push_back(words_.size());
      words_.resize(words_.size() + array.size() / 8);
      std::memcpy(&words_[starts_.back()], array.c_str(), array.size());
    }
    for (const auto& [array, type, sizes, strides, box, swizzle, promotion] : maps_) {
      const bool has_axes =
          sizes.size() <= max_axes && strides.size() + 1 == sizes.size() && box.size() == sizes.size();
      if (array >= arrays.size() || !has_axes) throw std::invalid_argument("a tensor map does not match its array");
    }
  }

  void start(uintptr_t stream, const std::vector<uintptr_t>& addresses) const {
    if (addresses.size() != starts_.size()) throw std::invalid_argument("each array needs one address");
    std::vector<uint64_t> words = words_;
    std::vector<TensorMap> encoded(maps_.size());
    std::vector<void*> parameters;
    parameters.reserve(starts_.size() + maps_.size());
    for (size_t i = 0; i < starts_.size(); ++i) {
      words[starts_[i]] = addresses[i];
      parameters.push_back(&words[starts_[i]]);
    }

    const InContext in_context(driver_, context_);
    constexpr uint32_t every_element[max_axes] = {1, 1, 1, 1, 1};
    constexpr int no_interleave = 0, fill_with_zeros = 0;
    for (size_t i = 0; i < maps_.size(); ++i) {
      const auto& [array, type, sizes, strides, box, swizzle, promotion] = maps_[i];
      const int status =
          driver_.encode_map(&encoded[i], type, sizes.size(), addresses[array], sizes.data(), strides.data(),
                             box.data(), every_element, no_interleave, swizzle, promotion, fill_with_zeros);
      driver_.check(status, "cuTensorMapEncodeTiled");
      parameters.push_back(&encoded[i]);
    }
    Configuration configuration = configuration_;
    configuration.stream = stream;
    driver_.check(driver_.launch(&configuration, function_, parameters.data(), nullptr), "cuLaunchKernelEx");
  }

 private:
  Driver driver_;
  uintptr_t context_, function_;
  Configuration configuration_;
  std::vector<uint64_t> words_;
  std::vector<size_t> starts_;
  std::vector<MapLayout> maps_;
};

}  // namespace

void bind_launch(nb::module_& m) {
  nb::class_<Launch>(m, "Launch")
      .def(nb::init<std::array<uintptr_t, 6>, uintptr_t, uintptr_t, unsigned, unsigned, unsigned, bool,
                    const std::vector<nb::bytes>&, std::vector<MapLayout>>())
      .def("start", &Launch::start, nb::call_guard<nb::gil_scoped_release>());  // it waits if the GPU's queue is full
}

}  // namespace samebits
