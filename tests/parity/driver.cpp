// Serves tests/python/test_parity.py. Each line of input is a job in JSON, which writes float32
// values to the file `output` and is answered by a line: "ok", or the error. One process takes many
// jobs because starting a GPU takes longer than running one.
//
//   {"job": "logits", "model": FOLDER, "output": FILE, "device": "cpu", "cuda" or "mlx",
//    "tokens": [sequences x length], "chunks": [lengths that add up to the length]}
//   {"job": "rope", "model": FOLDER, "output": FILE, "slides": true or false}: the frequencies of
//    the first such attention block, then its scale
//   {"job": "weights", "model": PATH, "output": FILE}: the embedding, and the matrices of the first
//    attention and MLP, dequantised
//
// "logits" and "weights" take a "quantization" of "int8" or "int4".

#include <algorithm>
#include <fstream>
#include <iostream>
#include <numeric>

#include "base/integers.h"
#include "conformance/devices.h"
#include "families/model.h"
#include "format/json_object.h"
#include "treadle/session.h"

namespace treadle {
namespace {

std::vector<int> integers(const JsonObject& job, std::string_view key) {
  const std::vector<int64_t> values = job.integers(key, {0, 1 << 30});
  return {values.begin(), values.end()};
}

Quantization quantization(const JsonObject& job) {
  if (!job.has("quantization")) return Quantization::none;
  return job.text("quantization") == "int4" ? Quantization::int4 : Quantization::int8;
}

/// Gives [sequences, length, vocabulary]. A step holds the next chunk of as many as fit.
std::vector<float> logits(const JsonObject& job) {
  const std::vector<int> tokens = integers(job, "tokens");
  const std::vector<int> chunks = integers(job, "chunks");
  const int length = std::reduce(chunks.begin(), chunks.end());
  const int sequences = static_cast<int>(tokens.size()) / length;
  Session session(job.text("model"), conformance::device_named(job.text("device")),
                  {.max_model_len = length,
                   .max_sequences = 32,
                   .max_step_tokens = 512,
                   .kv_cache_bytes = int64_t{512} << 20,
                   .snapshots = false,
                   .precise_activations = true},
                  quantization(job));
  const Layout& layout = session.layout();

  // Descending and interleaved, so that no table is contiguous.
  std::vector<std::vector<PageId>> pages(sequences);
  for (int page = sequences * ceil_div(length, layout.page_size) - 1; page >= 0; --page) {
    pages[page % sequences].push_back(PageId{page});
  }
  for (int i = 0; i < sequences; ++i) session.begin(SlotId{i}, {}, {});

  std::vector<float> logits(tokens.size() * layout.vocabulary);
  const auto step = [&](int first, int last, int start, int count) {
    std::vector<PackedRow> rows;
    std::vector<TokenId> packed;
    for (int i = first; i < last; ++i) {
      // Single tokens take the path of a decode.
      rows.push_back(
          {SlotId{i}, pages[i], start, count, 0, /*samples=*/count == 1, 0, /*scores=*/count > 1});
      std::copy_n(&tokens[i * length + start], count, std::back_inserter(packed));
    }
    const std::vector<RowOutput> outputs = session.step({rows, packed, /*wants_logits=*/true});
    for (int i = first; i < last; ++i) {
      float* out = &logits[static_cast<size_t>(i * length + start) * layout.vocabulary];
      for (const Prediction& each : outputs[i - first].predictions) {
        out = std::ranges::copy(each.logits, out).out;
      }
    }
  };
  int start = 0;
  for (const int count : chunks) {
    const int rows = std::max(layout.max_step_outputs / count, 1);
    for (int i = 0; i < sequences; i += rows) step(i, std::min(i + rows, sequences), start, count);
    start += count;
  }
  return logits;
}

std::vector<float> rope(const JsonObject& job) {
  const ModelSpec spec = open_random_model(job.text("model")).spec;
  for (const Block& block : spec.blocks) {
    const auto* attention = std::get_if<AttentionBlock>(&block);
    if (attention == nullptr || (attention->window > 0) != job.flag("slides", false)) continue;
    std::vector<float> values = attention->rope.frequencies;
    values.push_back(attention->rope.scale);
    return values;
  }
  throw Error("the model has no such attention block");
}

std::vector<float> weights(const JsonObject& job) {
  const ModelSpec spec = open_model(job.text("model"), quantization(job)).spec;
  const auto& attention = std::get<AttentionBlock>(spec.blocks[0]);
  const auto& mlp = std::get<MlpBlock>(spec.blocks[1]);
  std::vector<float> values;
  for (const Matrix& matrix :
       {spec.embedding, attention.query.weight, attention.key.weight, attention.value.weight,
        attention.output.weight, mlp.gate.weight, mlp.up.weight, mlp.down.weight}) {
    const size_t count = size_t{1} * matrix.rows * matrix.columns;
    values.resize(values.size() + count);
    dequantize(matrix, 0, std::span(values).last(count));
  }
  return values;
}

void run(const JsonObject& job) {
  const std::string kind = job.text("job");
  const std::vector<float> values = (kind == "rope"      ? rope
                                     : kind == "weights" ? weights
                                                         : logits)(job);
  std::ofstream(job.text("output"), std::ios::binary)
      .write(reinterpret_cast<const char*>(values.data()), std::ssize(values) * 4);
}

}  // namespace
}  // namespace treadle

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    try {
      treadle::run(treadle::JsonObject::parse(line, "the job"));
      std::cout << "ok\n" << std::flush;
    } catch (const std::exception& error) {
      std::cout << error.what() << '\n' << std::flush;
    }
  }
}
