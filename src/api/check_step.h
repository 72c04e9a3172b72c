#pragma once

#include "exec/step.h"

namespace treadle {

/// Throws InvalidArgument unless the slot exists.
void check_slot(SlotId slot, const Layout& layout);
/// Throws InvalidArgument unless every token is in the vocabulary.
void check_tokens(std::span<const TokenId> tokens, const Layout& layout);
/// Throws InvalidArgument unless a back end with this layout can run the step's rows.
void check_step(const Step& step, const Layout& layout);

}  // namespace treadle
