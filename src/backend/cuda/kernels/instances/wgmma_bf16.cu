#include "backend/cuda/kernels/linear_wgmma.cuh"

namespace treadle::cuda {

template LinearEntry wgmma_kernel<WeightFormat::bf16>(LinearKernel);

}  // namespace treadle::cuda
