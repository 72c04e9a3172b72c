#include "backend/cuda/kernels/linear_wgmma.cuh"

namespace treadle::cuda {

template LinearEntry wgmma_kernel<WeightFormat::affine>(LinearKernel);

}  // namespace treadle::cuda
