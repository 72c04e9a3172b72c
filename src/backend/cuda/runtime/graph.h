#pragma once

#include "backend/cuda/runtime/device.h"

namespace treadle::cuda {

using Graph = std::unique_ptr<CUgraphExec_st, Releaser<cudaGraphExecDestroy>>;

/// Records what `work` queues on the stream, without running it.
template <class Work>
Graph capture(cudaStream_t stream, const Work& work) {
  cudaGraph_t recorded = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  work();
  check(cudaStreamEndCapture(stream, &recorded));
  const std::unique_ptr<CUgraph_st, Releaser<cudaGraphDestroy>> owner(recorded);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, recorded, 0));
  return Graph(graph);
}

}  // namespace treadle::cuda
