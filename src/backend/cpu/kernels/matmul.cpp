#include "backend/cpu/kernels/matmul.h"

#include <algorithm>
#include <numeric>

#include "backend/cpu/kernels/tiles.h"
#include "backend/cpu/kernels/vector_ops.h"
#include "base/integers.h"

namespace treadle::cpu {
namespace {

// A task multiplies a batch of tokens by a run of panel pairs, a block of inputs at a time. Those
// weights stay in L1 while the tokens pass, and the tokens' inputs and sums stay in L2. A pair has
// a panel from each half of a section, since a core reads two streams of memory faster than one.
constexpr int kBlockDepth = 384;
constexpr int kTaskSums = 8 * kBatchTokens;  // Tokens times pairs.
constexpr int kTaskPairs = 32;
// Few tokens are bound by memory, which is fastest read in order and in long runs.
constexpr int kStreamingTokens = 16;
constexpr int kStreamingDepth = 1024;
// The most of each of four streams that a thread fetches before it is due. It must stay in L2.
constexpr size_t kIdleStreamBytes = 128 << 10;

using Batch = MatmulWorkspace::Batch;

/// Nearly equal ones, of whole tiles.
void make_batches(const Matmul& matmul, std::vector<Batch>& batches) {
  const int all[] = {static_cast<int>(matmul.inputs.size())};
  const std::span<const int> ends = matmul.group_ends.empty() ? all : matmul.group_ends;
  batches.clear();
  for (int matrix = 0, first = 0; matrix < std::ssize(ends); first = ends[matrix++]) {
    const int tokens = ends[matrix] - first;
    const int parts = ceil_div(tokens, kBatchTokens);
    const int tiles = ceil_div(tokens, kTileRows);
    const auto start = [&](int part) {
      return std::min(tokens, kTileRows * part_start(tiles, parts, part));
    };
    for (int part = 0; part < parts; ++part) {
      batches.push_back({matrix, first + start(part), start(part + 1) - start(part)});
    }
  }
}

/// A batch of tokens, and a run of pairs.
struct Task {
  const Matmul& matmul;
  const Section& section;
  const Batch& batch;
  int first_pair;
  int pairs;

  PanelPair panels(int pair) const {
    const std::byte* const first = section.panel(batch.matrix, first_pair + pair);
    return {first, first + section.matrix_bytes() / 2};
  }
};

// In what follows, `sums` is [tokens, 2, pairs, kPanelWidth].

void finish(const Task& task, float* sums) {
  const Matmul& matmul = task.matmul;
  const std::vector<float>& bias = matmul.weights->bias;
  const int count = task.pairs * kPanelWidth;
  const size_t width = matmul.weights->width(), half = task.section.panels / 2 * kPanelWidth;
  const size_t first = task.section.first_output + task.first_pair * kPanelWidth;
  for (int row = 0; row < 2 * task.batch.tokens; ++row, sums += count) {
    const size_t token = task.batch.first_token + row / 2, output = first + row % 2 * half;
    if (!bias.empty()) add_scaled(&bias[task.batch.matrix * width + output], 1, sums, count);
    if (matmul.epilogue == Epilogue::store) {
      std::copy_n(sums, count, matmul.outputs + token * width + output);
    } else if (matmul.epilogue == Epilogue::add) {
      add_scaled(sums, 1, matmul.outputs + token * width + output, count);
    } else if (row % 2 == 1) {
      apply_gate(sums - count, sums, matmul.gate, matmul.outputs + token * half + first, count);
    }
  }
}

void multiply_floats(const Task& task, std::span<const float* const> inputs, float* sums) {
  const PanelLayout& layout = task.section.layout;
  const int tokens = task.batch.tokens, pairs = task.pairs, whole = task.matmul.weights->depth;
  if (tokens == 1 && !layout.chunked()) {
    return multiply_panels(TokenProduct{layout.format, task.panels(0), pairs, whole,
                                        inputs[task.batch.first_token], sums});
  }
  const bool in_order = tokens <= kStreamingTokens;
  const int parts = ceil_div(whole, in_order ? kStreamingDepth : kBlockDepth);
  const int depth = layout.chunked() ? kChunkDepth : round_up(ceil_div(whole, parts), kGroupDepth);
  const int blocks = ceil_div(whole, depth);
  const size_t block_bytes = layout.bytes(depth);
  // With this little arithmetic, the processor's own prefetching does better.
  const bool prefetches = tokens > 2 || layout.chunked();
  struct Piece {
    int pair, block;
  };
  const auto piece = [&](int i) {
    return in_order ? Piece{i / blocks, i % blocks} : Piece{i % pairs, i / pairs};
  };
  const auto panels = [&](Piece at) {
    const auto [first, second] = task.panels(at.pair);
    return PanelPair{first + at.block * block_bytes, second + at.block * block_bytes};
  };

  FloatProduct product{.layout = layout,
                       .inputs = inputs.subspan(task.batch.first_token, tokens),
                       .sums_stride = 2 * pairs * kPanelWidth};
  for (int i = 0; i < pairs * blocks; ++i) {
    const Piece at = piece(i);
    product.panels = panels(at);
    product.first_input = at.block * depth;
    product.depth = std::min(depth, whole - product.first_input);
    product.sums = {sums + at.pair * kPanelWidth, sums + (pairs + at.pair) * kPanelWidth};
    product.accumulate = at.block > 0;
    product.next = prefetches && i + 1 < pairs * blocks ? panels(piece(i + 1)) : PanelPair{};
    multiply_panels(product);
  }
}

/// Deals a section's pairs into the fewest runs that fit a task and give every thread as many
/// tasks as the next.
struct Runs {
  int pairs;
  int count;

  Runs(const Section& section, int batches, int tokens, int threads) : pairs(section.panels / 2) {
    const int fewest = ceil_div(pairs, std::min(kTaskPairs, kTaskSums / tokens));
    count = std::min(pairs, round_up(fewest, threads / std::gcd(threads, batches)));
  }

  int first(int run) const { return part_start(pairs, count, run); }
  int size(int run) const { return first(run + 1) - first(run); }
};

/// Where a thread will begin to read a section, if few tokens pass through it.
Lookahead first_reads(const Section* section, int thread, int threads, size_t most_bytes) {
  if (section == nullptr) return {};
  const Runs runs(*section, 1, 1, threads);
  if (thread >= runs.count) return {};
  const std::byte* const first = section->panel(0, runs.first(thread));
  const std::byte* const second = first + section->matrix_bytes() / 2;
  const size_t split = Streams<kStreams>{runs.size(thread)}.panel(0, 2) * section->panel_bytes;
  return {{first, second, first + split, second + split},
          std::min(std::max(split, section->panel_bytes), most_bytes)};
}

/// A small matrix is fetched long before attention ends, so the one after it follows.
void fetch_when_idle(const Section* next, int thread, ThreadPool& pool) {
  const Lookahead soon = first_reads(next, thread, pool.size(), kIdleStreamBytes);
  const Section* const after = next ? next->next : nullptr;
  pool.fetch_when_idle(thread, soon,
                       first_reads(after, thread, pool.size(), kIdleStreamBytes - soon.bytes));
}

/// Calls `compute(task, sums)` for all of a section's tasks, and finishes them.
void run_tasks(const Matmul& matmul, const Section& section, std::span<const Batch> batches,
               ThreadPool& pool, const auto& compute) {
  const int batch_count = static_cast<int>(batches.size());
  const int tokens = std::ranges::max(batches, {}, &Batch::tokens).tokens;
  const Runs runs(section, batch_count, tokens, pool.size());
  const Section* const next = tokens <= kStreamingTokens ? section.next : nullptr;
  const int tasks = batch_count * runs.count;
  // A thread with nothing to multiply can still fetch.
  pool.run(next ? std::max(tasks, pool.size()) : tasks, [&, runs, next, tasks](int index,
                                                                               int thread) {
    if (index == thread) fetch_when_idle(next, thread, pool);
    if (index >= tasks) return;
    const int run = index % runs.count;
    const Task task{matmul, section, batches[index / runs.count], runs.first(run), runs.size(run)};
    alignas(64) float sums[kTaskSums * 2 * kPanelWidth];
    compute(task, sums);
    finish(task, sums);
  });
}

std::span<const float* const> reorder(const Matmul& matmul, std::span<const int> order,
                                      MatmulWorkspace& workspace, ThreadPool& pool) {
  const size_t tokens = matmul.inputs.size();
  float* const reordered = workspace.reordered.reserve(tokens * order.size());
  const float** const rows = workspace.reordered_rows.reserve(tokens);
  pool.for_each(std::ssize(matmul.inputs), [&](size_t token) {
    float* const row = reordered + token * order.size();
    std::ranges::transform(order, row, [&](int input) { return matmul.inputs[token][input]; });
    rows[token] = row;
  });
  return {rows, tokens};
}

void multiply(const Matmul& matmul, const Section& section, MatmulWorkspace& workspace,
              ThreadPool& pool) {
  const std::span<const float* const> inputs =
      section.input_order.empty() ? matmul.inputs
                                  : reorder(matmul, section.input_order, workspace, pool);
  const PanelFormat format = section.layout.format;
  const RoundedKernel* const kernel = takes_integers(format)        ? workspace.integer_kernel
                                      : format == PanelFormat::bf16 ? workspace.bf16_kernel
                                                                    : nullptr;
  if (kernel == nullptr) {
    return run_tasks(matmul, section, workspace.batches, pool,
                     [&](const Task& task, float* sums) { multiply_floats(task, inputs, sums); });
  }
  RoundedInputs rounded{format, static_cast<int>(inputs.size()), matmul.weights->depth,
                        workspace.precise ? 2 : 1};
  rounded.data = workspace.rounded.reserve(rounded.bytes());
  pool.for_each(std::ssize(matmul.inputs),
                [&](int token) { kernel->round(inputs[token], token, rounded); });
  run_tasks(matmul, section, workspace.batches, pool, [&](const Task& task, float* sums) {
    kernel->multiply({section.layout, task.panels(0), task.pairs, rounded, task.batch.first_token,
                      task.batch.tokens, sums, 2 * task.pairs * kPanelWidth});
  });
}

/// No task has both a gate and what it gates, if they are in different sections.
void multiply_then_gate(const Matmul& matmul, MatmulWorkspace& workspace, ThreadPool& pool) {
  const int half = matmul.weights->width() / 2;
  float* const sums = workspace.ungated.reserve(matmul.inputs.size() * 2 * half);
  multiply({matmul.weights, matmul.inputs, matmul.group_ends, sums}, workspace, pool);
  pool.for_each(std::ssize(matmul.inputs), [&](size_t token) {
    const float* const gates = sums + token * 2 * half;
    apply_gate(gates, gates + half, matmul.gate, matmul.outputs + token * half, half);
  });
}

}  // namespace

void multiply(const Matmul& matmul, MatmulWorkspace& workspace, ThreadPool& pool) {
  const std::vector<Section>& sections = matmul.weights->sections;
  if (matmul.epilogue == Epilogue::gate && sections.size() > 1) {
    return multiply_then_gate(matmul, workspace, pool);
  }
  make_batches(matmul, workspace.batches);
  if (workspace.batches.empty()) return;
  for (const Section& section : sections) multiply(matmul, section, workspace, pool);
}

}  // namespace treadle::cpu
