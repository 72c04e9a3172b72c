#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "server/service.h"

namespace treadle {

/// Who may use the server.
class Access {
 public:
  /// With no keys, none is asked for. An origin is as browsers send it, or "*" for any.
  Access(std::span<const std::string> keys, std::vector<std::string> origins, bool loopback);

  /// Throws a Refusal if the request comes from a web page that is not allowed.
  void check_origin(const HttpRequest& request) const;
  /// The header lines that let an allowed page read the response.
  std::string cors_headers(const HttpRequest& request) const;
  /// Returns the request's tenant: the index of its key, or 0 if none is required. Throws a Refusal
  /// if it has no valid one.
  int authenticate(const HttpRequest& request) const;

 private:
  using Digest = std::array<unsigned char, 32>;
  static Digest digest(std::string_view key);
  bool is_listed(std::string_view origin) const;

  std::vector<Digest> keys_;
  std::vector<std::string> origins_;
  bool loopback_;
};

}  // namespace treadle
