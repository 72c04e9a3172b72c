#include "server/access.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace treadle {
namespace {

/// Whether a Host header names a machine in a way that no web site's DNS can take over.
bool is_literal(std::string_view host) {
  const std::string_view name = host.substr(0, host.find(':'));
  return host.starts_with('[') || name == "localhost" ||
         name.find_first_not_of("0123456789.") == std::string_view::npos;
}

std::string_view key_of(const HttpRequest& request) {
  constexpr std::string_view kScheme = "Bearer ";
  if (strncasecmp(request.authorization.c_str(), kScheme.data(), kScheme.size()) != 0) {
    return request.api_key;
  }
  return std::string_view(request.authorization).substr(kScheme.size());
}

}  // namespace

Access::Access(std::span<const std::string> keys, std::vector<std::string> origins, bool loopback)
    : origins_(std::move(origins)), loopback_(loopback) {
  for (const std::string& key : keys) {
    if (key.empty()) fail<InvalidArgument>("an API key must not be empty");
    keys_.push_back(digest(key));
  }
  for (std::string& origin : origins_) {
    if (origin.ends_with('/')) origin.pop_back();
    if (origin != "*" && !origin.starts_with("http://") && !origin.starts_with("https://")) {
      fail<InvalidArgument>("an allowed origin is * or like https://example.com, not {:?}", origin);
    }
  }
}

Access::Digest Access::digest(std::string_view key) {
  Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), digest.data());
  return digest;
}

bool Access::is_listed(std::string_view origin) const {
  return std::ranges::any_of(origins_,
                             [&](const auto& own) { return own == "*" || own == origin; });
}

void Access::check_origin(const HttpRequest& request) const {
  // A page can point its own name at this machine, and so seem to be of the same origin.
  // It would have no key, though.
  const std::string plain = "http://" + request.host, secure = "https://" + request.host;
  const bool trusted_host =
      !keys_.empty() || is_literal(request.host) || is_listed(plain) || is_listed(secure);
  const bool same_origin = trusted_host && (request.origin == plain || request.origin == secure);
  if (!request.origin.empty() && !is_listed(request.origin) && !same_origin) {
    throw Refusal(403, "pages from this origin may not use the server; see --allowed-origins");
  }
  if (loopback_ && !trusted_host) {
    throw Refusal(403, "this host name needs --api-key, or a place in --allowed-origins");
  }
}

std::string Access::cors_headers(const HttpRequest& request) const {
  if (request.origin.empty() || !is_listed(request.origin)) return {};
  std::string lines =
      fmt::format("Access-Control-Allow-Origin: {}\r\nVary: Origin\r\n", request.origin);
  if (!request.requested_headers.empty()) {
    lines += fmt::format("Access-Control-Allow-Headers: {}\r\n", request.requested_headers);
  }
  return lines;
}

int Access::authenticate(const HttpRequest& request) const {
  if (keys_.empty()) return 0;
  // Digests have one length and all are compared, so the time taken says nothing about a key.
  const Digest given = digest(key_of(request));
  int found = -1;
  for (int i = 0; i < std::ssize(keys_); ++i) {
    if (CRYPTO_memcmp(given.data(), keys_[i].data(), given.size()) == 0) found = i;
  }
  if (found < 0) throw Refusal(401, "the API key is missing or wrong", {}, "invalid_api_key");
  return found;
}

}  // namespace treadle
