#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "families/model.h"
#include "families/storage/named_tensors.h"
#include "families/storage/quantize.h"
#include "format/packed_words.h"
#include "format/tensor_views.h"
#include "model/inspect.h"

namespace treadle {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Encoding = Matrix::Encoding;

ModelSpec routed(std::string_view scheme, Quantization quantization = {}) {
  const std::string config = fmt::format(
      R"({{"model_type": "qwen3_moe", "vocab_size": 70, "hidden_size": 256, "head_dim": 64,
      "num_hidden_layers": 1, "num_attention_heads": 4, "num_experts": 3, "num_experts_per_tok": 2,
      "moe_intermediate_size": 96, "norm_topk_prob": true, "quantization_config": {}}})",
      scheme);
  return make_random_model(config, {}, quantization).spec;
}

const Matrix& query(const ModelSpec& spec) {
  return std::get<AttentionBlock>(spec.blocks[0]).query.weight;
}

const ExpertsBlock& experts(const ModelSpec& spec) {
  return std::get<ExpertsBlock>(spec.blocks[1]);
}

std::vector<float> weights_of(const Matrix& matrix) {
  std::vector<float> weights(size_t{1} * matrix.count * matrix.rows * matrix.columns);
  dequantize(matrix, 0, weights);
  return weights;
}

double norm_of(const std::vector<float>& x) {
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
}

double distance(const std::vector<float>& a, std::vector<float> b) {
  std::ranges::transform(a, b, b.begin(), std::minus());
  return norm_of(b);
}

/// Each group spread evenly over its levels, which is what a quantiser has to beat.
std::vector<float> plainly_rounded(std::vector<float> weights, const Matrix& like) {
  const auto top = static_cast<float>((1 << like.coding.bits) - 1);
  for (size_t start = 0; start < weights.size(); start += like.block) {
    const std::span group = std::span(weights).subspan(start, like.block);
    const auto [low, high] = std::ranges::minmax(group);
    const float step = (high - low) / top, zero = std::round(-low / step);
    for (float& x : group) x = step * (std::clamp(std::round(x / step) + zero, 0.0F, top) - zero);
  }
  return weights;
}

TEST(QuantizationAtLoad, RoundsWellAndLeavesRoutersAlone) {
  const ModelSpec stored = routed("null");
  for (const auto& [quantization, bits] :
       {std::pair{Quantization::int8, 8}, {Quantization::int4, 4}}) {
    const ModelSpec spec = routed("null", quantization);
    for (const auto& [before, after] :
         {std::pair{query(stored), query(spec)},
          {experts(stored).gate_up.weight, experts(spec).gate_up.weight},
          {experts(stored).down.weight, experts(spec).down.weight}}) {
      ASSERT_EQ(after.coding.bits, bits);
      const std::vector<float> exact = weights_of(before);
      // Eight bits are symmetric, and so give up a few levels.
      EXPECT_LT(distance(exact, weights_of(after)),
                (bits == 4 ? 1 : 1.15) * distance(exact, plainly_rounded(exact, after)));
    }
    EXPECT_EQ(spec.embedding.coding.bits, 8);
    EXPECT_EQ(spec.head.coding.bits, 8);
    EXPECT_EQ(experts(spec).router.weight.encoding, Encoding::dense);
  }
}

TEST(QuantizationAtLoad, DoesNotDependOnTheOrderOfReads) {
  const Matrix scales_first = query(routed("null", Quantization::int4));
  const std::vector<float> scales = scales_first.scales->to_floats();
  const Matrix values_first = query(routed("null", Quantization::int4));
  EXPECT_EQ(weights_of(values_first), weights_of(scales_first));
  EXPECT_EQ(values_first.scales->to_floats(), scales);
}

/// Every tensor holds one value.
struct Constant : TensorSource {
  explicit Constant(float value) : value(value) {}

  bool stores(const std::string&) const override { return false; }
  TensorHeader describe(const std::string&) const override { return {}; }
  Tensor get(const TensorRequest& request) const override {
    return map_floats(random_tensors({})->get(request), [this](float) { return value; });
  }

  float value;
};

TEST(QuantizationAtLoad, TakesConstantsAndRefusesWhatIsNotFinite) {
  for (const Quantization quantization : {Quantization::int8, Quantization::int4}) {
    const auto rounded = [&](float value) {
      const Constant source(value);
      return weights_of(
          families::quantized(families::named_tensors({}, source, false), quantization)
              ->matrix({"m", 1, 64}))[7];
    };
    for (const float value : {0.0F, 1e-20F, 0.25F, -3.0F}) {
      EXPECT_NEAR(rounded(value), value, 1e-3 * std::abs(value) + 1e-7);
    }
    for (const float value : {NAN, INFINITY, -1e30F}) {
      EXPECT_THAT([&] { rounded(value); }, ThrowsMessage<Error>(HasSubstr("m.weight")));
    }
  }
}

TEST(RandomWeights, HaveTheSizeOfFloatsInEveryScheme) {
  const ModelSpec floats = routed("null");
  for (const char* scheme : {R"({"quant_method": "fp8", "weight_block_size": [128, 128]})",
                             R"({"quant_method": "awq", "bits": 4, "group_size": 128})",
                             R"({"quant_method": "gptq", "bits": 8, "group_size": -1})"}) {
    const ModelSpec spec = routed(scheme, Quantization::int8);
    EXPECT_NE(query(spec).encoding, Encoding::dense);
    EXPECT_LT(weight_bytes(spec), 0.55 * weight_bytes(floats));
    EXPECT_NEAR(norm_of(weights_of(query(spec))) / norm_of(weights_of(query(floats))), 1, 0.15);
    EXPECT_NEAR(norm_of(weights_of(experts(spec).down.weight)) /
                    norm_of(weights_of(experts(floats).down.weight)),
                1, 0.15);
  }
}

TEST(Schemes, OthersAreRefusedByName) {
  const auto compressed = [](std::string_view format, std::string_view weights) {
    return fmt::format(R"({{"quant_method": "compressed-tensors", "format": "{}",
        "config_groups": {{"a": {{"weights": {{{}}}}}}}}})",
                       format, weights);
  };
  const std::vector<std::pair<std::string, const char*>> cases{
      {R"({"quant_method": "bitsandbytes"})", "bitsandbytes"},
      {R"({"quant_method": "mxfp4"})", "mxfp4"},
      {R"({"quant_method": "fp8", "fmt": "e5m2"})", "e5m2"},
      {R"({"quant_method": "fp8", "weight_block_size": [16, 16]})", "[16,16]"},
      {R"({"quant_method": "awq", "bits": 4, "version": "gemv"})", "gemv"},
      {R"({"quant_method": "gptq", "bits": 3})", "bits: expected 4 or 8, found 3"},
      {R"({"quant_method": "gptq", "bits": 4, "group_size": 16})", "group_size"},
      {R"({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"})", "marlin"},
      {R"({"quant_method": "compressed-tensors", "transform_config": {"a": 1}})", "transform"},
      {compressed("nvfp4-pack-quantized", R"("num_bits": 4)"), "nvfp4"},
      {compressed("pack-quantized", R"("num_bits": 4, "type": "float")"), "8 for floats"},
      {compressed("pack-quantized", R"("num_bits": 4, "strategy": "token")"), "token"},
  };
  for (const auto& [scheme, complaint] : cases) {
    EXPECT_THAT([&] { routed(scheme); }, ThrowsMessage<Error>(HasSubstr(complaint)));
  }
}

TEST(Views, GiveTheSameBytesFromAnyOffset) {
  const auto source = random_tensors({});
  const Tensor floats = source->get({"a", {300, 24}});
  const Tensor words = source->get({"b", {300, 24, 4}, {}, 1, TensorRequest::Content::int32});
  for (const Tensor& view :
       {transposed(floats), select_columns(floats, {23, 0, 0}),
        select_rows(floats, 300, {299, 0, 7}), repeat_rows(source->get({"c", {2, 3, 5}}), 64, 150),
        unpack_words(words, 192, 300, {4, Packing::awq_rows, true}),
        unpack_words(words, 24, 1200, {8, Packing::columns, true}),
        unpack_words(words, 2399, 24, {4, Packing::rows})}) {
    std::vector<std::byte> whole(view.byte_count()), pieces(whole.size());
    view.data->read(0, whole);
    for (size_t at = 0, size = 1; at < whole.size(); at += size, size = size * 7 % 1999) {
      view.data->read(at, std::span(pieces).subspan(at, std::min(size, whole.size() - at)));
    }
    EXPECT_EQ(pieces, whole);
  }
}

}  // namespace
}  // namespace treadle
