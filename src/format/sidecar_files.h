#pragma once

#include <filesystem>

namespace treadle {

/// Files beside config.json that change what the weights mean.
inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kModelOptConfigFile = "hf_quant_config.json";

/// Throws if `directory` holds a PEFT adapter, which transformers would apply to the weights.
void reject_peft_adapter(const std::filesystem::path& directory);

/// Throws if `directory` holds a ModelOpt config that declares quantised weights.
void reject_modelopt_weights(const std::filesystem::path& directory);

}  // namespace treadle
