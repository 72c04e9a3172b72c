#include "format/random_tensors.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "treadle/types.h"

namespace treadle {
namespace {

/// The wyrand generator at any counter: one multiplication gives 64 bits.
uint64_t random_bits(uint64_t counter) {
  const uint64_t state = counter * 0xa0761d6478bd642f;
  const auto product = static_cast<__uint128_t>(state) * (state ^ 0xe7037ed1a0b428db);
  return static_cast<uint64_t>(product >> 64) ^ static_cast<uint64_t>(product);
}

/// An element's bits are (random & mask) + base. Consecutive bit patterns are consecutive floats,
/// so this spreads magnitudes over a few octaves, with no arithmetic on floats and no carry between
/// the elements of a word.
struct Pattern {
  uint64_t mask = 0;
  uint64_t base = 0;
};

class RandomData : public TensorData {
 public:
  RandomData(uint64_t key, Pattern element, size_t element_bytes) : key_(key) {
    const uint64_t each_element = ~uint64_t{0} / ((uint64_t{1} << 8 * element_bytes) - 1);
    word_ = {element.mask * each_element, element.base * each_element};
  }

  void read(size_t offset, std::span<std::byte> out) const override {
    const auto word = [key = key_, pattern = word_](size_t index) {
      return (random_bits(key + index) & pattern.mask) + pattern.base;
    };
    const auto byte = [&](size_t at) { return static_cast<std::byte>(word(at / 8) >> at % 8 * 8); };
    size_t i = 0;
    for (; i < out.size() && (offset + i) % 8 != 0; ++i) out[i] = byte(offset + i);
    for (size_t index = (offset + i) / 8; i + 8 <= out.size(); i += 8, ++index) {
      const uint64_t bits = word(index);
      std::memcpy(&out[i], &bits, 8);
    }
    for (; i < out.size(); ++i) out[i] = byte(offset + i);
  }

 private:
  uint64_t key_;
  Pattern word_;
};

/// Either sign, and magnitudes over 2^`octave_bits` octaves, with about this root mean square.
Pattern float_pattern(DType dtype, float rms, int octave_bits) {
  const float octaves = std::exp2(octave_bits);
  const float least = rms / std::sqrt((std::pow(4.0F, octaves) - 1) / (octaves * std::log(4.0F)));
  const auto mask = [&](int bits, int fraction_bits) {
    return uint64_t{1} << (bits - 1) | ((uint64_t{1} << (fraction_bits + octave_bits)) - 1);
  };
  switch (dtype) {
    case DType::f32:
      return {mask(32, 23), std::bit_cast<uint32_t>(least)};
    case DType::f16:
      return {mask(16, 10), std::bit_cast<uint16_t>(static_cast<_Float16>(least))};
    case DType::bf16:
      return {mask(16, 7), Bf16::from(least).bits};
    case DType::u8:
      break;
  }
  fail<InvalidArgument>("random weights need a floating-point type");
}

/// Four neighbouring exponents, which give random E2M1 values about this root mean square.
Pattern mxfp4_scale_pattern(float rms) {
  constexpr float kValueRms = 2.93F;
  constexpr float kScaleRms = 4.61F;  // Of 1, 2, 4 and 8.
  return {3, static_cast<uint64_t>(127 + std::lround(std::log2(rms / (kValueRms * kScaleRms))))};
}

float wanted_rms(const TensorRequest& request, RandomWeights::Scale scale) {
  const float unit_gain = 1 / std::sqrt(static_cast<float>(request.inputs));
  const auto pick = [&](float test, float benchmark) {
    return scale == RandomWeights::Scale::test ? test : benchmark;
  };
  switch (request.role) {
    case Role::embedding:
    case Role::norm:
      return 1;
    case Role::norm_minus_one:
      return 1.25F;
    case Role::output_norm:
      return pick(1, 0.02F);
    case Role::query_norm:
      return unit_gain;
    case Role::head:
    case Role::router:
      return pick(2 * unit_gain, 0.02F);
    case Role::projection:
      return pick(1.2F * unit_gain, 0.002F);
    case Role::expert_input:
      return pick(4 * unit_gain, 0.002F);
    case Role::expert_output:
      return pick(0.1F * unit_gain, 0.002F);
    case Role::bias:
      return pick(0.3F, 0.001F);
    case Role::sinks:
    case Role::log_rates:
      return pick(3, 1);
  }
  return 1;
}

class RandomTensors : public TensorSource {
 public:
  explicit RandomTensors(const RandomWeights& weights) : weights_(weights) {}

  bool stores(const std::string&) const override { return false; }
  TensorHeader describe(const std::string& name) const override {
    fail("random weights have no header for {}", name);
  }

  Tensor get(const TensorRequest& request) const override {
    uint64_t key = random_bits(weights_.seed + 1);
    for (const unsigned char letter : request.name) key = random_bits(key + letter);
    const bool floats = request.content == TensorRequest::Content::floats;
    const DType dtype = floats ? weights_.dtype : DType::u8;
    return {request.name, dtype, request.shape,
            std::make_shared<RandomData>(key, pattern(request), size_of(dtype))};
  }

 private:
  Pattern pattern(const TensorRequest& request) const {
    const float rms = wanted_rms(request, weights_.scale);
    if (request.content == TensorRequest::Content::mxfp4_scales) return mxfp4_scale_pattern(rms);
    if (request.content != TensorRequest::Content::floats) return {0xff, 0};
    // Norms get signs too: without them, a tied head would always predict the input token.
    const Pattern either = float_pattern(weights_.dtype, rms, request.role == Role::norm ? 0 : 2);
    if (request.role != Role::norm_minus_one) return either;
    const uint64_t sign = std::bit_floor(either.mask);  // Negative, with a mean of -1.
    return {either.mask - sign, either.base + sign};
  }

  RandomWeights weights_;
};

}  // namespace

std::unique_ptr<TensorSource> random_tensors(const RandomWeights& weights) {
  return std::make_unique<RandomTensors>(weights);
}

}  // namespace treadle
