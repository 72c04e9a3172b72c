#include <flashinfer/sampling.cuh>

#include "flashinfer.h"

namespace treadle::bench {
namespace {

namespace peer = flashinfer::sampling;

constexpr bool kDeterministic = true;

template <class T>
T* writable(std::span<const T> array) {
  return const_cast<T*>(array.data());
}

}  // namespace

cudaError_t flashinfer_sample(const SampleCall& call, int top_k, int vocabulary,
                              cudaStream_t stream) {
  float* rows = writable(call.probabilities);
  TokenId* ids = call.ids.data();
  auto* valid = reinterpret_cast<bool*>(call.valid.data());
  const int batch = call.ids.size();
  const uint64_t seed = call.seeding.seed;
  if (!call.min_p.empty()) {
    return peer::MinPSamplingFromProb<float, int>(rows, writable(call.min_p), ids, valid, nullptr,
                                                  batch, 0, vocabulary, kDeterministic, nullptr,
                                                  seed, nullptr, 0, stream);
  }
  if (call.top_p.empty()) {
    return peer::TopKSamplingFromProb<float, int>(rows, ids, valid, nullptr, nullptr, batch, top_k,
                                                  vocabulary, kDeterministic, nullptr, seed,
                                                  nullptr, 0, stream);
  }
  if (call.top_k.empty()) {
    return peer::TopPSamplingFromProb<float, int>(rows, ids, valid, nullptr, writable(call.top_p),
                                                  batch, 0, vocabulary, kDeterministic, nullptr,
                                                  seed, nullptr, 0, stream);
  }
  return peer::TopKTopPSamplingFromProb<float, int>(
      rows, nullptr, writable(call.top_p), ids, valid, nullptr, batch, top_k, 0, vocabulary,
      kDeterministic, nullptr, seed, nullptr, 0, stream);
}

cudaError_t flashinfer_verify(const VerifyCall& call, int vocabulary, cudaStream_t stream) {
  return peer::ChainSpeculativeSampling<float, int>(
      writable(call.draft_probabilities), writable(call.draft_ids),
      writable(call.target_probabilities), call.ids.data(), call.accepted.data(),
      call.emitted.data(), call.emitted.size(), call.drafts, vocabulary, kDeterministic, nullptr,
      call.seeding.seed, nullptr, 0, stream);
}

}  // namespace treadle::bench
