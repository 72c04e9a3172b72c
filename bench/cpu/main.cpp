// Measures this machine's read bandwidth, and beside it the kernels on weights and keys that are
// too large for any cache. It uses every processor that it may: choose fewer with `taskset`.
// Arguments choose the rows: formats by name, BF16 `tiles` and `dots`, and `attention`.
// `vectors` keeps integers off the tiles.

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string_view>
#include <vector>

#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/matmul.h"
#include "base/machine.h"

namespace treadle::cpu {
namespace {

constexpr size_t kBytes = size_t{1} << 30;

double median_seconds(const auto& work) {
  std::vector<double> times(5);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    work();
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// Each thread loads from every cache line of `Streams` runs of memory at once.
template <size_t Streams>
double read_gb_s(const std::byte* memory, ThreadPool& pool) {
  // An odd number of lines keeps the streams in different cache sets.
  const size_t run = ((kBytes / pool.size() / Streams / 64 - 1) | 1) * 64;
  const double seconds = median_seconds([&] {
    pool.run(pool.size(), [&](int task, int) {
      const volatile std::byte* const start = memory + task * Streams * run;
      for (size_t at = 0; at < run; at += 64) {
#pragma GCC unroll 8
        for (size_t stream = 0; stream < Streams; ++stream) {
          [[maybe_unused]] const std::byte loaded = start[stream * run + at];
        }
      }
    });
  });
  return static_cast<double>(run * Streams * pool.size()) / seconds / 1e9;
}

struct Format {
  std::string_view name;
  PanelLayout layout;
  const RoundedKernel* bf16_kernel = nullptr;
  const RoundedKernel* integer_kernel = nullptr;
};

constexpr Factors kEach32{Factors::Type::f16, 5}, kEach256{Factors::Type::f16, 8};
constexpr Factors kBytesEach32{Factors::Type::int8, 5};
constexpr Format kFormats[] = {
    {"BF16", {PanelFormat::bf16}},
    {"FP8", {PanelFormat::fp8, 0, {{{Factors::Type::f32, 7}}}}},
    {"Q8_0", {PanelFormat::int8, 128, {kEach32}}},
    {"Q6_K", {PanelFormat::int6, 32, {kEach256, {}, {Factors::Type::int8, 4}}}},
    {"Q5_0", {PanelFormat::int5, 16, {kEach32}}},
    {"Q4_K", {PanelFormat::int4, 0, {kEach256, kEach256, kBytesEach32, kBytesEach32}}},
    {"MXFP4", {PanelFormat::mxfp4, 8, {{{Factors::Type::e8m0, 5}}}}}};

void time_matrices(const Format& format, int panels, int depth, std::byte* memory,
                   ThreadPool& pool) {
  PackedMatrix matrix{.depth = depth,
                      .sections = {{format.layout, 0, panels, format.layout.bytes(depth)}}};
  MatmulWorkspace workspace{.integer_kernel = format.integer_kernel,
                            .bf16_kernel = format.bf16_kernel};
  for (const int tokens : {1, 2, 4, 16, 512}) {
    const auto inputs = make_lazy_array<float>(size_t(tokens) * matrix.depth);
    const auto outputs = make_lazy_array<float>(size_t(tokens) * matrix.width());
    std::fill_n(inputs.get(), tokens * matrix.depth, 0.5f);
    std::vector<const float*> rows(tokens);
    for (size_t t = 0; t < rows.size(); ++t) rows[t] = &inputs[t * matrix.depth];

    const size_t stored = kBytes / matrix.matrix_bytes();
    const size_t count = ((size_t{1} << 30) / (tokens + 4) * 4 / matrix.width()) / matrix.depth + 1;
    size_t next = 0;
    const double seconds = median_seconds([&] {
      for (size_t i = 0; i < count; ++i) {
        matrix.sections[0].data = memory + next++ % stored * matrix.matrix_bytes();
        multiply({&matrix, rows, {}, outputs.get()}, workspace, pool);
      }
    });
    const double rate = static_cast<double>(count) / seconds / 1e9;
    fmt::print("{:6} {:5} x {:4} {:7} {:7.1f} {:8.0f}\n", format.name, matrix.width(), matrix.depth,
               tokens, rate * matrix.matrix_bytes(),
               rate * 2 * tokens * matrix.width() * matrix.depth);
  }
}

/// The last `tokens` of each sequence attend to its context, in layer after layer.
void time_attention(Attention attention, int sequences, int context, int tokens, std::byte* memory,
                    ThreadPool& pool) {
  constexpr int kPageSize = 16;
  const int row_pages = context / kPageSize;
  std::vector<PageId> pages(sequences * row_pages);
  for (size_t i = 0; i < pages.size(); ++i) pages[i] = static_cast<PageId>(i);
  std::vector<KvRow> rows;
  rows.reserve(sequences);
  for (int i = 0; i < sequences; ++i) {
    rows.push_back({.start = context - tokens,
                    .count = tokens,
                    .first_token = i * tokens,
                    .pages = std::span(pages).subspan(i * row_pages, row_pages)});
  }
  const size_t width = size_t(attention.heads) * attention.head_size;
  const std::vector<float> queries(sequences * tokens * width);
  std::vector<float> output(queries.size());
  attention.rows = rows;
  attention.queries = queries.data();
  attention.query_stride = width;
  attention.output = output.data();
  attention.scale = 1;
  attention.bf16_kernel = MatmulWorkspace().bf16_kernel;

  const size_t head_bytes = attention.head_size * sizeof(Bf16), run = kPageSize * head_bytes;
  const size_t layer_bytes = 2 * run * attention.kv_heads,
               layers = kBytes / pages.size() / layer_bytes;
  const size_t count = layers / tokens + 1;
  AttentionWorkspace workspace;
  size_t next = 0;
  const double seconds = median_seconds([&] {
    for (size_t i = 0; i < count; ++i) {
      std::byte* const keys = memory + next++ % layers * layer_bytes;
      attention.earlier = attention.own = {KvStore::Kind::pages, keys,       keys + run, kPageSize,
                                           layers * layer_bytes, head_bytes, 2 * run};
      attend(attention, workspace, pool);
    }
  });
  const double rate = static_cast<double>(count) / seconds / 1e9;
  fmt::print("{:2} / {} x {:3} {:5} {:7} {:7} {:7.1f} {:8.0f}\n", attention.heads,
             attention.kv_heads, attention.head_size, sequences, context, tokens,
             rate * pages.size() * layer_bytes,
             rate * 4 * sequences * tokens * width * (context - (tokens - 1) / 2.0));
}

void run(std::span<char*> names) {
  const auto named = [&](std::string_view name) {
    return std::ranges::find(names, name) != names.end();
  };
  const auto chosen = [&](std::string_view name) { return names.empty() || named(name); };
  ThreadPool pool;
  const auto array = make_lazy_array<std::byte>(kBytes, Usage::dense);
  std::byte* const memory = array.get();
  std::fill_n(memory, kBytes, std::byte{0x3b});  // Normal numbers in every format, as are the sums.

  const double rates[] = {read_gb_s<1>(memory, pool), read_gb_s<2>(memory, pool),
                          read_gb_s<4>(memory, pool), read_gb_s<8>(memory, pool)};
  fmt::print(
      "{}, {} threads: reads {:.1f} GB/s ({:.1f}, {:.1f}, {:.1f} and {:.1f} in 1, 2, 4 and 8 "
      "streams a thread)\n",
      simd_target(), pool.size(), std::ranges::max(rates), rates[0], rates[1], rates[2], rates[3]);
  fmt::print("format        shape  tokens    GB/s  GFLOP/s\n");
  std::vector<Format> formats(std::begin(kFormats), std::end(kFormats));
  for (const RoundedKernel& kernel : bf16_kernels()) {
    formats.push_back(
        {&kernel == &bf16_kernels().back() ? "dots" : "tiles", {PanelFormat::bf16}, &kernel});
  }
  for (Format& format : formats) {
    if (!chosen(format.name)) continue;
    format.integer_kernel = named("vectors") ? &integer_kernels().back() : integer_kernels().data();
    time_matrices(format, 60, 576, memory, pool);
    time_matrices(format, 256, 3072, memory, pool);
  }

  if (!chosen("attention")) return;
  fmt::print("       heads  rows context  tokens    GB/s  GFLOP/s\n");
  for (const Attention& shape : {Attention{.heads = 9, .kv_heads = 3, .head_size = 64},
                                 Attention{.heads = 16, .kv_heads = 8, .head_size = 128},
                                 Attention{.heads = 64, .kv_heads = 8, .head_size = 64}}) {
    for (const auto& [rows, context, tokens] : {std::tuple{1, 144, 1},
                                                {16, 144, 1},
                                                {1, 1024, 1},
                                                {1, 8192, 1},
                                                {1, 1024, 5},
                                                {1, 512, 512},
                                                {1, 2048, 512}}) {
      time_attention(shape, rows, context, tokens, memory, pool);
    }
  }
}

}  // namespace
}  // namespace treadle::cpu

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  treadle::cpu::run({argv + 1, argv + argc});
}
