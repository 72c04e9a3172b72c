#pragma once

/// What a profile calls the kernels that it also gives bytes for, or that it times from outside.
namespace treadle::cuda::kernel_names {

inline constexpr const char* kQueryKeyValue = "query, key, value";
inline constexpr const char* kAttention = "attention";
inline constexpr const char* kSlidingAttention = "sliding attention";
inline constexpr const char* kAttentionOutput = "attention output";
inline constexpr const char* kGateUp = "gate, up";
inline constexpr const char* kDown = "down";
inline constexpr const char* kRouter = "router";
inline constexpr const char* kExpertGateUp = "expert gate, up";
inline constexpr const char* kExpertDown = "expert down";
inline constexpr const char* kSharedGateUp = "shared gate, up";
inline constexpr const char* kSharedDown = "shared down";
inline constexpr const char* kDeltaInput = "delta input";
inline constexpr const char* kDeltaRecurrence = "delta recurrence";
inline constexpr const char* kDeltaScan = "delta scan";
inline constexpr const char* kDeltaOutput = "delta output";
inline constexpr const char* kSideProjection = "side projection";
inline constexpr const char* kSideGate = "side gate";
inline constexpr const char* kSideDown = "side down";
inline constexpr const char* kHead = "head";
inline constexpr const char* kSampler = "sampler";

}  // namespace treadle::cuda::kernel_names
