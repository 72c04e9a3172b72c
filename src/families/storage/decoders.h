#pragma once

#include "families/matrices.h"
#include "families/storage/scheme.h"

namespace treadle::families {

/// Whether a module's weights are stored, in any format.
bool stores_matrix(const TensorSource& tensors, const std::string& module);

/// A module's matrix, in whichever format its tensors have.
Matrix stored_matrix(const Scheme& scheme, const TensorSource& tensors,
                     const MatrixRequest& request);

/// A stack that is stored whole under the request's very name: as floats, FP8 or packed words.
Matrix stored_stack(const Scheme& scheme, const TensorSource& tensors, const MatrixRequest& request,
                    int count);

/// A matrix or a stack as the scheme would store it, made of a source's random values.
Matrix random_matrix(const Scheme& scheme, const TensorSource& random, const MatrixRequest& request,
                     int count);

}  // namespace treadle::families
