#pragma once

#include <memory>

#include "families/matrices.h"
#include "families/storage/scheme.h"

namespace treadle::families {

/// The checkpoint that transformers would read from these tensors, which must outlive it. With
/// `random` tensors, every projection and expert is quantised as the scheme says.
std::unique_ptr<Checkpoint> named_tensors(const Scheme& scheme, const TensorSource& tensors,
                                          bool random);

}  // namespace treadle::families
