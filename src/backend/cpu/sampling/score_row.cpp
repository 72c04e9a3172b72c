#include "backend/cpu/sampling/score_row.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "backend/cpu/sampling/tile.h"

namespace treadle::cpu {
namespace {

using namespace sampling;

constexpr int kLeastSharedTiles = 8;

std::span<const float> tile_of(std::span<const float> scores, int tile) {
  const size_t first = size_t{kTile} * tile;
  return scores.subspan(first, std::min<size_t>(kTile, scores.size() - first));
}

uint32_t winner(std::span<const float> weights, const Noise& noise, int first_index) {
  Key leader = kNoKey;
  float lead = 0;
  for (int i = 0; i < std::ssize(weights); ++i) {
    // An entry is at most weight / uniform, so most lose without taking a logarithm.
    if (weights[i] == 0 || 2 * weights[i] < lead * noise.uniform(first_index + i)) continue;
    leader = higher(leader, race_entry(weights[i], noise, first_index + i));
    lead = leader == kNoKey ? 0 : score_of(leader);
  }
  return id_of(leader);
}

}  // namespace

ScoreRow::ScoreRow(std::span<const float> scores, int eligible, const Weigher& weigher,
                   float* scratch, ThreadPool* pool)
    : scores_(scores.first(eligible)),
      tiles_(tile_count(eligible)),
      scratch_(scratch),
      low_(weigher.lowest()) {
  const int tiles = tile_count(scores.size());
  const int parts = pool ? std::clamp(tiles / kLeastSharedTiles, 1, pool->size()) : 1;
  const auto summarise = [&](int part, int) {
    const int end = part_start(tiles, parts, part + 1);
    for (int tile = part_start(tiles, parts, part); tile < end; ++tile) {
      const TileSummary summary = summarise_tile(tile_of(scores, tile), weigher);
      bests_[tile] = summary.best;
      masses_[tile] = summary.mass;
    }
  };
  pool ? pool->run(parts, summarise) : summarise(0, 0);
  for (int tile = 0; tile < tiles; ++tile) best_score_ = std::max(best_score_, bests_[tile]);
  weigher_ = weigher.relative_to(best_score_);
  for (int tile = 0; tile < tiles; ++tile) {
    masses_[tile] = TileSummary{bests_[tile], masses_[tile]}.mass_by(weigher_);
  }
  total_ = std::accumulate(masses_.begin(), masses_.begin() + tiles, 0.0);
}

std::span<const float> ScoreRow::scores_of(int tile) const { return tile_of(scores_, tile); }

Key ScoreRow::best() const {
  const int tile = std::ranges::find(bests_, best_score_) - bests_.begin();
  const auto found = std::find(scores_.begin() + tile * kTile, scores_.end(), best_score_);
  return make_key(best_score_, found - scores_.begin());
}

Key ScoreRow::under_best(int count) const {
  const int whole_tiles = scores_.size() / kTile;
  if (count > whole_tiles) return kNoKey;
  std::array<Key, kMaxTiles> floors;
  for (int tile = 0; tile < whole_tiles; ++tile) floors[tile] = tile_floor(bests_[tile], tile);
  std::nth_element(floors.begin(), floors.begin() + count - 1, floors.begin() + whole_tiles,
                   std::greater());
  return floors[count - 1];
}

int ScoreRow::list(Key low, Key high) {
  const float low_score = score_of(low);
  int size = 0;
  for (int tile = 0; tile < tiles_; ++tile) {
    if (!reaches(tile, low)) continue;
    for (const float& score : scores_of(tile)) {
      if (score < low_score) continue;
      const Key key = make_key(score, &score - scores_.data());
      if (key < low || key >= high) continue;
      if (size == kListSize) return size + 1;
      list_[size++] = key;
    }
  }
  std::sort(list_.begin(), list_.begin() + size, std::greater());
  listed_masses_[0] = 0;
  for (int i = 0; i < size; ++i) {
    listed_masses_[i + 1] = listed_masses_[i] + weigher_(score_of(list_[i]));
  }
  return size;
}

Key ScoreRow::race_listed(int count, const Noise& noise) const {
  Key leader = kNoKey;
  for (const Key key : std::span(list_).first(count)) {
    leader = higher(leader, race_entry(weigher_(score_of(key)), noise, id_of(key)));
  }
  return make_key(scores_[id_of(leader)], id_of(leader));
}

Extent ScoreRow::keep(Key low) {
  low_ = low;
  int count = 0;
  double mass = 0;
  for (int tile = 0; tile < tiles_; ++tile) {
    float weights[kTile];
    const Extent extent = reaches(tile, low)
                              ? weigh_tile(scores_of(tile), tile * kTile, weigher_, low, weights)
                              : Extent{};
    masses_[tile] = extent.mass;
    count += extent.count;
    mass += extent.mass;
  }
  return {count, static_cast<float>(mass)};
}

Extent ScoreRow::bound(Key low) const {
  int count = 0;
  double mass = 0;
  for (int tile = 0; tile < tiles_; ++tile) {
    if (!reaches(tile, low)) continue;
    count += kTile;
    mass += masses_[tile];
  }
  return {count, static_cast<float>(mass)};
}

Key ScoreRow::race(const Noise& noise) const {
  const int tile = winner(std::span(masses_).first(tiles_), noise.of_tiles(), 0);
  const auto scores = scores_of(tile);
  float weights[kTile];
  weigh_tile(scores, tile * kTile, weigher_, low_, weights);
  const uint32_t id = winner({weights, scores.size()}, noise, tile * kTile);
  return make_key(scores_[id], id);
}

void ScoreRow::store(Key low, float mass, float* out, int size) const {
  std::fill_n(out, size, 0);
  for (int tile = 0; tile < tiles_; ++tile) {
    if (!reaches(tile, low)) continue;
    const auto scores = scores_of(tile);
    float weights[kTile];
    weigh_tile(scores, tile * kTile, weigher_, low, weights);
    std::transform(weights, weights + scores.size(), out + tile * kTile,
                   [=](float weight) { return weight / mass; });
  }
}

Key ScoreRow::race_residual(Key low, float mass, const float* draft, const Noise& noise) const {
  const std::span residual(scratch_, scores_.size());
  store(low, mass, scratch_, residual.size());
  std::transform(residual.begin(), residual.end(), draft, scratch_, std::minus());
  const ScoreRow row(residual, residual.size(), {.probabilities = true});
  return is_usable(row) ? row.race(noise) : kNoKey;
}

}  // namespace treadle::cpu
