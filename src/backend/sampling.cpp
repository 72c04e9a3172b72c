#include "treadle/sampling.h"

#include <algorithm>
#include <string_view>

#include "backend/cpu/sampling/calls.h"
#include "backend/devices.h"
#include "base/error.h"

#ifdef TREADLE_CUDA
#include "backend/cuda/sampling/calls.h"
#endif

namespace treadle {
namespace {

void require_within(std::string_view what, int64_t value, int low, int high) {
  if (value < low || value > high) {
    fail<InvalidArgument>("{} must be from {} to {}, not {}", what, low, high, value);
  }
}

/// Checks the arrays of one call.
struct Arrays {
  Device device;
  size_t batch;

  void require_on_device([[maybe_unused]] std::string_view name,
                         [[maybe_unused]] const void* data) const {
#ifdef TREADLE_CUDA
    if (device == Device::cuda && !cuda::is_device_accessible(data)) {
      fail<InvalidArgument>("{} is not in memory that the GPU can use", name);
    }
#endif
  }

  template <class T>
  void require(std::string_view name, std::span<T> array, size_t per_row = 1) const {
    if (array.size() != batch * per_row) {
      fail<InvalidArgument>("{} must have {} elements for each of {} rows, and it has {} in all",
                            name, per_row, batch, array.size());
    }
    if (!array.empty()) require_on_device(name, array.data());
  }

  template <class T>
  void allow(std::string_view name, std::span<T> array, size_t per_row = 1) const {
    if (!array.empty()) require(name, array, per_row);
  }

  void allow(const Seeding& seeding) const {
    allow("seeds", seeding.seeds);
    allow("offsets", seeding.offsets);
  }

  void require_workspace(std::span<std::byte> workspace, size_t bytes) const {
    if (workspace.size() < bytes) {
      fail<InvalidArgument>("the workspace must have {} bytes, and it has {}", bytes,
                            workspace.size());
    }
    if (reinterpret_cast<uintptr_t>(workspace.data()) % 16 != 0) {
      fail<InvalidArgument>("the workspace must be aligned to 16 bytes");
    }
    require_on_device("the workspace", workspace.data());
  }
};

}  // namespace

SamplingPlan::SamplingPlan(Device device, int max_batch, int vocabulary)
    : device_(resolve_device(device)), max_batch_(max_batch), vocabulary_(vocabulary) {
  if (device == Device::mlx) fail<InvalidArgument>("device: expected cpu or cuda, found mlx");
  require_within("max_batch", max_batch, 1, kMaxBatch);
  require_within("the vocabulary", vocabulary, 1, kMaxVocabulary);
}

size_t SamplingPlan::workspace_bytes() const {
#ifdef TREADLE_CUDA
  if (device_ == Device::cuda) return cuda::sampling_workspace_bytes(max_batch_, vocabulary_);
#endif
  return cpu::sampling_workspace_bytes(vocabulary_);
}

void SamplingPlan::sample(const SampleCall& call, std::span<std::byte> workspace,
                          [[maybe_unused]] void* stream) const {
  require_within("the batch, which is the size of ids,", call.ids.size(), 1, max_batch_);
  if (!call.logits.empty() + !call.bf16_logits.empty() + !call.probabilities.empty() != 1) {
    fail<InvalidArgument>("exactly one of logits, bf16_logits and probabilities must be given");
  }
  if (!call.probabilities.empty() && !call.temperature.empty()) {
    fail<InvalidArgument>("temperature needs logits; with probabilities, top_k 1 is greedy");
  }
  const Arrays arrays{device_, call.ids.size()};
  arrays.allow("logits", call.logits, vocabulary_);
  arrays.allow("bf16_logits", call.bf16_logits, vocabulary_);
  arrays.allow("probabilities", call.probabilities, vocabulary_);
  arrays.allow("temperature", call.temperature);
  arrays.allow("min_p", call.min_p);
  arrays.allow("top_k", call.top_k);
  arrays.allow("top_p", call.top_p);
  arrays.allow(call.seeding);
  arrays.require("ids", call.ids);
  arrays.allow("valid", call.valid);
  arrays.require_workspace(workspace, workspace_bytes());
#ifdef TREADLE_CUDA
  if (device_ == Device::cuda) return cuda::sample(call, vocabulary_, workspace.data(), stream);
#endif
  cpu::sample(call, vocabulary_, workspace.data());
}

void SamplingPlan::verify(const VerifyCall& call, std::span<std::byte> workspace,
                          [[maybe_unused]] void* stream) const {
  require_within("the batch, which is the size of emitted,", call.emitted.size(), 1, max_batch_);
  require_within("drafts", call.drafts, 0, kMaxDrafts);
  const size_t drafts = call.drafts;
  const Arrays arrays{device_, call.emitted.size()};
  arrays.require("draft_ids", call.draft_ids, drafts);
  arrays.require("draft_probabilities", call.draft_probabilities, drafts * vocabulary_);
  arrays.require("target_probabilities", call.target_probabilities, (drafts + 1) * vocabulary_);
  arrays.allow(call.seeding);
  arrays.require("ids", call.ids, drafts + 1);
  arrays.require("emitted", call.emitted);
  arrays.allow("accepted", call.accepted);
  arrays.allow("valid", call.valid);
  arrays.require_workspace(workspace, workspace_bytes());
#ifdef TREADLE_CUDA
  if (device_ == Device::cuda) return cuda::verify(call, vocabulary_, workspace.data(), stream);
#endif
  cpu::verify(call, vocabulary_, workspace.data());
}

}  // namespace treadle
