#pragma once

#include <span>

#include "exec/sampling/maths.h"

namespace treadle::cpu {

/// Of at most kTile scores.
sampling::TileSummary summarise_tile(std::span<const float> scores,
                                     const sampling::Weigher& weigher);

/// Writes the weight of each of at most kTile tokens from key `low` up, and 0 for the others.
/// `weights` holds kTile floats.
sampling::Extent weigh_tile(std::span<const float> scores, int first_id,
                            const sampling::Weigher& weigher, sampling::Key low, float* weights);

}  // namespace treadle::cpu
