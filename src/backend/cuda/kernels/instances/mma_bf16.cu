#include "backend/cuda/kernels/linear_mma.cuh"

namespace treadle::cuda {

template LinearEntry mma_kernel<WeightFormat::bf16>(LinearKernel, bool);

}  // namespace treadle::cuda
