#pragma once

#include <array>
#include <span>

#include "base/thread_pool.h"
#include "exec/sampling/draw.h"
#include "treadle/sampling.h"

namespace treadle::cpu {

/// The `Row` of exec/sampling/draw.h and output.h, for one thread.
class ScoreRow {
  using Key = sampling::Key;

 public:
  /// Reads `scores`, which must outlive the row. Only the first `eligible` can be listed or kept;
  /// the others still add to `total`. `race_residual` needs `scratch`, as large as `scores`.
  /// A `pool` shares the one pass over them that every row needs.
  ScoreRow(std::span<const float> scores, int eligible, const sampling::Weigher& weigher,
           float* scratch = nullptr, ThreadPool* pool = nullptr);

  sampling::Weigher weigher() const { return weigher_; }
  float best_score() const { return best_score_; }
  float total() const { return total_; }
  float score(TokenId id) const { return scores_[id]; }

  Key best() const;
  Key under_best(int count) const;
  int list(Key low, Key high);
  Key listed(int i) const { return list_[i]; }
  float listed_mass(int count) const { return listed_masses_[count]; }
  Key race_listed(int count, const sampling::Noise& noise) const;
  sampling::Extent keep(Key low);
  sampling::Extent bound(Key low) const;
  Key race(const sampling::Noise& noise) const;

  void store(Key low, float mass, float* out, int size) const;
  Key race_residual(Key low, float mass, const float* draft, const sampling::Noise& noise) const;

 private:
  static constexpr int kMaxTiles = SamplingPlan::kMaxVocabulary / sampling::kTile;

  std::span<const float> scores_of(int tile) const;
  bool reaches(int tile, Key low) const {
    return sampling::tile_ceiling(bests_[tile], tile) >= low;
  }

  std::span<const float> scores_;
  int tiles_;
  float* scratch_;
  sampling::Weigher weigher_;
  float best_score_ = -sampling::kInfinity;
  float total_ = 0;
  Key low_;  // Tokens from here up are in play.
  std::array<float, kMaxTiles> bests_;
  std::array<float, kMaxTiles> masses_;  // Of the tokens in play.
  std::array<Key, sampling::kListSize> list_;
  std::array<float, sampling::kListSize + 1> listed_masses_;
};

}  // namespace treadle::cpu
