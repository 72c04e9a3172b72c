#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace treadle {

struct ModelFlags;

/// XXH64. Batch outputs store its values, so the algorithm must never change.
uint64_t hash_bytes(std::string_view bytes, uint64_t seed = 0);

/// The checkpoint contents and the flags that determine the results of a batch.
///
/// Batch outputs store it, so the fields keep their order and values in every release. A new field
/// may be appended: only the fields that both sides have are compared.
class RunIdentity {
 public:
  /// Downloads the checkpoint if it is not cached. Large checkpoints are sampled, not read in full.
  explicit RunIdentity(const ModelFlags& flags);

  /// The values of the fields, joined by '-'.
  std::string serialize() const;
  /// Describes the first field in which `serialized` differs from this identity, if any.
  std::optional<std::string> find_mismatch(std::string_view serialized) const;

 private:
  struct Field {
    std::string_view name;
    std::string value;
  };

  std::vector<Field> fields_;
};

}  // namespace treadle
