#include "format/sidecar_files.h"

#include "base/error.h"
#include "format/json_object.h"

namespace treadle {

void reject_peft_adapter(const std::filesystem::path& directory) {
  const std::filesystem::path path = directory / kAdapterConfigFile;
  if (!std::filesystem::exists(path)) return;
  fail(
      "{}: PEFT adapters are not supported; merge the adapter with PEFT's merge_and_unload() and "
      "save the result to a new directory, or use a copy of the checkpoint without this file",
      path.string());
}

void reject_modelopt_weights(const std::filesystem::path& directory) {
  const std::filesystem::path path = directory / kModelOptConfigFile;
  if (!std::filesystem::exists(path)) return;
  const JsonObject file = JsonObject::read(path);
  const JsonObject fields = file.has("quantization") ? file.object("quantization") : file;
  // It is null if only the KV cache was calibrated.
  if (fields.has("quant_algo")) {
    fields.refuse("quant_algo", "null (ModelOpt's weight formats are not supported)");
  }
}

}  // namespace treadle
