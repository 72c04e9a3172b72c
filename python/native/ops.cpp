#include <fmt/ranges.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "bindings.h"
#include "treadle/attention.h"
#include "treadle/sampling.h"

namespace treadle {
namespace {

namespace nb = nanobind;
using Array = nb::ndarray<nb::ro>;
using NamedArrays = std::map<std::string, Array>;

template <class T>
bool holds(const Array& array) {
  const nb::dlpack::dtype type = array.dtype();
  if constexpr (std::is_same_v<T, Bf16>) {
    // NumPy has no bfloat16, so its bits stand for it.
    constexpr auto kBfloat = static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat);
    return type == nb::dlpack::dtype{kBfloat, 16, 1} || type == nb::dtype<uint16_t>();
  } else {
    return type == nb::dtype<T>() || (std::is_same_v<T, uint64_t> && type == nb::dtype<int64_t>());
  }
}

template <class T>
constexpr const char* kTypeName = std::is_same_v<T, float>     ? "float32"
                                  : std::is_same_v<T, Bf16>    ? "bfloat16"
                                  : std::is_same_v<T, int32_t> ? "int32"
                                                               : "64-bit integers";

/// The arrays of one call, by name. All are contiguous and on one device.
class Arrays {
 public:
  explicit Arrays(const NamedArrays& arrays) : arrays_(arrays) {
    const auto& [first_name, first] = *arrays.begin();
    for (const auto& [name, array] : arrays) {
      if (array.device_type() != first.device_type() || array.device_id() != first.device_id()) {
        fail<InvalidArgument>("{} and {} are on different devices", first_name, name);
      }
      int64_t stride = 1;
      for (size_t axis = array.ndim(); array.size() > 0 && axis-- > 0;) {
        if (array.shape(axis) > 1 && array.stride(axis) != stride) {
          fail<InvalidArgument>("{} must be contiguous", name);
        }
        stride *= static_cast<int64_t>(array.shape(axis));
      }
    }
    if (first.device_type() == nb::device::cuda::value) {
      device = Device::cuda;
    } else if (first.device_type() != nb::device::cpu::value) {
      fail<InvalidArgument>("{} must be on the CPU or a CUDA device", first_name);
    }
  }

  /// Empty if there is no such array.
  template <class T>
  std::span<const T> input(const std::string& name, std::initializer_list<int> shape) const {
    const auto found = arrays_.find(name);
    if (found == arrays_.end()) return {};
    const Array& array = found->second;
    if (!holds<T>(array)) fail<InvalidArgument>("{} must hold {}", name, kTypeName<T>);
    const std::span actual(array.shape_ptr(), array.ndim());
    if (!std::ranges::equal(actual, shape)) {
      fail<InvalidArgument>("{} must have the shape {}, not {}", name, std::span(shape), actual);
    }
    return {static_cast<const T*>(array.data()), array.size()};
  }

  /// One that the package made for this call.
  template <class T>
  std::span<T> output(const std::string& name) const {
    const Array& array = arrays_.at(name);
    return {static_cast<T*>(const_cast<void*>(array.data())), array.nbytes() / sizeof(T)};
  }

  template <size_t kAxes>
  std::array<int, kAxes> shape(const std::string& name) const {
    const Array& array = arrays_.at(name);
    if (array.ndim() != kAxes) fail<InvalidArgument>("{} must have {} axes", name, kAxes);
    std::array<int, kAxes> sizes{};
    for (size_t axis = 0; axis < kAxes; ++axis) {
      if (!std::in_range<int>(array.shape(axis))) fail<InvalidArgument>("{} is too large", name);
      sizes[axis] = static_cast<int>(array.shape(axis));
    }
    return sizes;
  }

  Seeding seeding(uint64_t seed, uint64_t offset, int batch) const {
    return {seed, offset, input<uint64_t>("seed", {batch}), input<uint64_t>("offset", {batch})};
  }

  Device device = Device::cpu;

 private:
  const NamedArrays& arrays_;
};

void sample(void* stream, const NamedArrays& named, bool joint, uint64_t seed, uint64_t offset) {
  const Arrays arrays(named);
  const bool has_logits = named.contains("logits");
  const auto [batch, vocabulary] = arrays.shape<2>(has_logits ? "logits" : "probabilities");
  SampleCall call{.probabilities = arrays.input<float>("probabilities", {batch, vocabulary}),
                  .temperature = arrays.input<float>("temperature", {batch}),
                  .min_p = arrays.input<float>("min_p", {batch}),
                  .top_k = arrays.input<int32_t>("top_k", {batch}),
                  .top_p = arrays.input<float>("top_p", {batch}),
                  .joint = joint,
                  .seeding = arrays.seeding(seed, offset, batch),
                  .ids = arrays.output<TokenId>("ids"),
                  .valid = arrays.output<uint8_t>("valid")};
  if (has_logits && holds<Bf16>(named.at("logits"))) {
    call.bf16_logits = arrays.input<Bf16>("logits", {batch, vocabulary});
  } else {
    call.logits = arrays.input<float>("logits", {batch, vocabulary});
  }
  SamplingPlan(arrays.device, batch, vocabulary)
      .sample(call, arrays.output<std::byte>("workspace"), stream);
}

void verify(void* stream, const NamedArrays& named, uint64_t seed, uint64_t offset) {
  const Arrays arrays(named);
  const auto [batch, rows, vocabulary] = arrays.shape<3>("target_probabilities");
  const int drafts = rows - 1;
  SamplingPlan(arrays.device, batch, vocabulary)
      .verify({.drafts = drafts,
               .draft_ids = arrays.input<TokenId>("draft_ids", {batch, drafts}),
               .draft_probabilities =
                   arrays.input<float>("draft_probabilities", {batch, drafts, vocabulary}),
               .target_probabilities =
                   arrays.input<float>("target_probabilities", {batch, rows, vocabulary}),
               .seeding = arrays.seeding(seed, offset, batch),
               .ids = arrays.output<TokenId>("ids"),
               .emitted = arrays.output<int32_t>("emitted"),
               .accepted = arrays.output<int32_t>("accepted"),
               .valid = arrays.output<uint8_t>("valid")},
              arrays.output<std::byte>("workspace"), stream);
}

void attend(void* stream, const NamedArrays& named,
            const std::vector<std::tuple<int, int, std::vector<int32_t>>>& given_rows, float scale,
            int window) {
  const Arrays arrays(named);
  const auto [tokens, heads, head_size] = arrays.shape<3>("queries");
  const auto [page_count, page_size, kv_heads, _] = arrays.shape<4>("keys");
  const auto cache_shape = {page_count, page_size, kv_heads, head_size};
  std::vector<std::vector<PageId>> tables;
  std::vector<AttentionRow> rows;
  tables.reserve(given_rows.size());
  rows.reserve(given_rows.size());
  for (const auto& [start, count, pages] : given_rows) {
    std::vector<PageId>& table = tables.emplace_back(pages.size());
    std::ranges::transform(pages, table.begin(), [](int32_t page) { return PageId{page}; });
    rows.push_back({start, count, table});
  }
  paged_attention({.queries = arrays.input<Bf16>("queries", {tokens, heads, head_size}).data(),
                   .keys = arrays.input<Bf16>("keys", cache_shape).data(),
                   .values = arrays.input<Bf16>("values", cache_shape).data(),
                   .output = arrays.output<Bf16>("output").data(),
                   .rows = rows,
                   .tokens = tokens,
                   .heads = heads,
                   .kv_heads = kv_heads,
                   .head_size = head_size,
                   .page_count = page_count,
                   .page_size = page_size,
                   .scale = scale,
                   .window = window,
                   .sinks = arrays.input<float>("sinks", {heads}).data()},
                  arrays.device, stream);
}

/// Binds an operation whose stream, which Python has as an integer, comes first.
template <class... Arguments>
void bind(nb::module_& module, const char* name, void (*operation)(void*, Arguments...)) {
  module.def(
      name,
      [operation](uintptr_t stream, Arguments... arguments) {
        operation(std::bit_cast<void*>(stream), arguments...);
      },
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace

void bind_ops(nb::module_& module) {
  module.def("workspace_bytes", [](Device device, int batch, int vocabulary) {
    return SamplingPlan(device, batch, vocabulary).workspace_bytes();
  });
  bind(module, "sample", sample);
  bind(module, "verify", verify);
  bind(module, "paged_attention", attend);
}

}  // namespace treadle
