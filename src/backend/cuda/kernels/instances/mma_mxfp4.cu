#include "backend/cuda/kernels/linear_mma.cuh"

namespace treadle::cuda {

template LinearEntry mma_kernel<WeightFormat::mxfp4>(LinearKernel, bool);

}  // namespace treadle::cuda
