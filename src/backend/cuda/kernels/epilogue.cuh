#pragma once

// What happens to a product's sums. A lane has two adjacent rows of two adjacent tokens in each
// group of 8 tokens. The tensor cores idle meanwhile, so addresses are worked out once for a tile,
// and reads are apart from writes so that they can be started early.

#include <type_traits>

#include "backend/cuda/kernels/heads.cuh"

namespace treadle::cuda {

/// What a lane needs for one of its tokens.
struct TokenInputs {
  float factor;
  float2 pair;  ///< The residual, or the cosine and sine.
  int place;
};

__device__ inline float activate(const Activation& activation, float2 value) {
  const float gate = min_or_nan(value.x, activation.clamp);
  const float up = -min_or_nan(-min_or_nan(value.y, activation.clamp), activation.clamp);
  const float slope = fmaf(gate * gate, activation.cubic * -kLog2E, activation.alpha * -kLog2E);
  return gate * reciprocal_fast(1 + exp2_fast(gate * slope)) * (up + activation.up_offset);
}

/// Sums each of kCount values over the 8 lanes that share a token, as a balanced tree. Lane 4g + t
/// gets the sum of value g % kCount.
template <int kCount, int kDistance = 4>
__device__ inline float sum_over_rows(const float (&values)[kCount]) {
  if constexpr (kDistance == 32) {
    return values[0];
  } else {
    constexpr int kOther = kCount > 1;
    const bool upper = lane_id() & kDistance;
    float sums[(kCount + 1) / 2];
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      sums[i / 2] = (upper ? values[i + kOther] : values[i]) +
                    __shfl_xor_sync(kAllLanes, upper ? values[i] : values[i + kOther], kDistance);
    }
    return sum_over_rows<(kCount + 1) / 2, 2 * kDistance>(sums);
  }
}

/// One warp's part in finishing a tile of weights for a tile of tokens. In a run of groups, a
/// lane's tokens are numbered from 0.
class TileFinisher {
 public:
  __device__ TileFinisher(const LinearParams& params, int tile, const TokenTile& tokens)
      : p_(params),
        row_(tile * kTileRows + lane_id() / 4 * 2),
        first_(tokens.first),
        count_(tokens.count),
        left_(opaque(count_ - place_of(0, 0))) {
    if (p_.bias != nullptr) bias_ = load_pair(p_.bias + tokens.matrix * p_.weights.rows());
  }

  /// Comes before `load` and `store`.
  template <Epilogue kKind>
  __device__ void aim() {
    using enum Epilogue;
    const int token = first_ + place_of(0, 0);
    const auto in_panel = [&](const Panel& panel, int own, int column) {
      return Places(own, [&](int at) { return panel.at(at, column); });
    };
    if constexpr (kKind == store) {
      output_ = {token, [&](int at) { return p_.floats + int64_t{at} * p_.weights.rows() + row_; }};
    } else if constexpr (kKind == store_bf16) {
      output_ = in_panel(p_.panel, token, row_);
    } else if constexpr (kKind == gate) {
      output_ =
          in_panel(p_.panel, first_ + lane_id() / 4, row_ / kTileRows * 8 + lane_id() % 4 * 2);
    } else if constexpr (kKind == residual) {
      const Residual& stream = p_.residual;
      output_ = in_panel(stream.weighted, token, row_);
      pairs_ = {token, [&](int at) { return stream.values + int64_t{at} * stream.width + row_; }};
      norm_weight_ = load_pair(stream.norm_weight);
    } else {
      pairs_ = {token, [&](int at) { return turn_of(p_.heads, at, row_); }};
      if constexpr (kKind == heads) cached_ = {p_.heads, row_};
      if constexpr (kKind == queries)
        output_ = {token, [&](int at) { return query_of(p_.heads, at, row_); }};
    }
  }

  /// Reads what kGroups groups of tokens need, from group `group` of the tile on.
  template <Epilogue kKind, int kGroups>
  __device__ void load(TokenInputs (&inputs)[2 * kGroups], int group) const {
    using enum Epilogue;
    const bool scales = kKind != residual && p_.factors != nullptr;
    const float* factors = p_.factors + (first_ & p_.factor_mask) + place_of(0, 0);
    const int* places = p_.heads.places + first_ + place_of(0, 0);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int place = (group + i / 2) * 8 + i % 2;
      const bool real = is_real(group, i);
      inputs[i].factor = real && scales ? factors[place] : 1;
      if constexpr (kKind == residual || kKind == heads || kKind == queries) {
        inputs[i].pair = load_if(real, pairs_.at(group, i));
      }
      if constexpr (kKind == heads) inputs[i].place = real ? places[place] : kNotCached;
    }
  }

  template <Epilogue kKind, WeightFormat kFormat, int kGroups>
  __device__ void store(const float* sums, const TokenInputs (&inputs)[2 * kGroups],
                        int group) const {
    using enum Epilogue;
    constexpr float kUnshift = kFormat == WeightFormat::bf16 ? 1 : 1LL << kWeightShift;
    float kept[2 * kGroups];
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const auto& [factor, pair, place] = inputs[i];
      const float* own = sums + i / 2 * 4 + i % 2;
      float2 value{fmaf(own[0], factor * kUnshift, bias_.x),
                   fmaf(own[2], factor * kUnshift, bias_.y)};
      const bool real = is_real(group, i);
      if constexpr (kKind == Epilogue::store) {
        store_if(real, output_.at(group, i), value);
      } else if constexpr (kKind == heads) {
        cached_.store(p_.heads.cache, place, value, pair);
      } else if constexpr (kKind == gate) {
        kept[i] = activate(p_.activation, value);
        if (i % 2 == 0) continue;
        store_if((group + i / 2) * 8 + lane_id() / 4 < count_, output_.at(group, i - 1),
                 transpose(pack_bf16(kept[i - 1], kept[i])));
      } else {
        if constexpr (kKind == queries) value = rotate(value, pair);
        if constexpr (kKind == residual) {
          value = {pair.x + value.x, pair.y + value.y};
          store_if(real, pairs_.at(group, i), value);
          kept[i] = fmaf(value.x, value.x, value.y * value.y);
          value = {value.x * norm_weight_.x, value.y * norm_weight_.y};
        }
        store_if(real, output_.at(group, i), pack_bf16(value.x, value.y));
      }
    }
    if constexpr (kKind == residual) {
      const int place = place_of(group, lane_id() / 4);
      store_if(lane_id() < 8 * kGroups && place < count_,
               p_.residual.squares + (first_ + place) * p_.weights.tiles + row_ / kTileRows,
               __float_as_uint(sum_over_rows(kept)));
    }
  }

  /// Where a lane's token is in the tile.
  __device__ static int place_of(int group, int i) {
    return (group + i / 2) * 8 + lane_id() % 4 * 2 + i % 2;
  }

 private:
  /// A lane's elements in an array whose groups of tokens are evenly spaced.
  class Places {
   public:
    Places() = default;
    template <class Address>
    __device__ Places(int token, Address address)
        : first_{bytes(address(token)), bytes(address(token + 1))},
          group_bytes_(bytes(address(8)) - bytes(address(0))) {}

    __device__ std::byte* at(int group, int i) const {
      return first_[i % 2] + (group + i / 2) * group_bytes_;
    }

   private:
    __device__ static std::byte* bytes(const void* at) {
      return static_cast<std::byte*>(const_cast<void*>(at));
    }

    std::byte* first_[2];
    unsigned group_bytes_;
  };

  __device__ bool is_real(int group, int i) const { return (group + i / 2) * 8 + i % 2 < left_; }

  __device__ float2 load_pair(const float* per_row) const {
    return __ldg(reinterpret_cast<const float2*>(per_row + row_));
  }

  const LinearParams& p_;
  int row_;
  int first_;
  int count_;
  int left_;  ///< Tokens from the lane's first on.
  float2 bias_{};
  float2 norm_weight_;
  Places output_;
  Places pairs_;
  CachedPair cached_;
};

/// Calls `work` with a tile's epilogue as a compile-time constant. Only experts are ever MXFP4.
template <WeightFormat kFormat, class Work>
__device__ inline void with_epilogue(const LinearParams& params, int tile, Work work) {
  using enum Epilogue;
  const Epilogue kind = params.epilogue;
  if (kind == gate) return work(std::integral_constant<Epilogue, gate>{});
  if constexpr (kFormat != WeightFormat::mxfp4) {
    if (kind == residual) return work(std::integral_constant<Epilogue, residual>{});
    if (kind == store) return work(std::integral_constant<Epilogue, store>{});
    if (kind == heads) {
      if (tile * kTileRows >= params.heads.query_rows)
        return work(std::integral_constant<Epilogue, heads>{});
      return work(std::integral_constant<Epilogue, queries>{});
    }
  }
  work(std::integral_constant<Epilogue, store_bf16>{});
}

/// Brings what a large tile will be added to into the L2 cache, while it is being multiplied.
__device__ inline void prefetch_residual(const LinearParams& params, int tile,
                                         const TokenTile& tokens) {
  if (params.epilogue != Epilogue::residual) return;
  const Residual& stream = params.residual;
#pragma unroll 1
  for (int token = tokens.first + lane_id(); token < tokens.first + tokens.count; token += 32) {
    prefetch_line(stream.values + int64_t{token} * stream.width + tile * kTileRows);
  }
}

/// Finishes a large tile two groups at a time, reading each batch's inputs kAhead batches early.
template <WeightFormat kFormat, int kAhead, int kSums>
__device__ __forceinline__ void finish_tile(const LinearParams& params, int tile,
                                            const TokenTile& tokens, const float (&sums)[kSums]) {
  constexpr int kBatches = kSums / 8;
  with_epilogue<kFormat>(params, tile, [&](auto kind) {
    TileFinisher finisher(params, tile, tokens);
    finisher.aim<kind()>();
    TokenInputs inputs[kBatches][4];
#pragma unroll
    for (int batch = -kAhead; batch < kBatches; ++batch) {
      if (batch > 0 && batch % 4 == 0 && batch * 16 >= tokens.count) return;
      if (const int next = batch + kAhead; next < kBatches)
        finisher.load<kind(), 2>(inputs[next], 2 * next);
      if (batch >= 0)
        finisher.store<kind(), kFormat, 2>(sums + 8 * batch, inputs[batch], 2 * batch);
    }
  });
}

}  // namespace treadle::cuda
