#include "format/hub/settings.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <sstream>

#include "base/error.h"
#include "base/file.h"

namespace treadle::hub {
namespace {

namespace fs = std::filesystem;

/// The first of these variables that is not empty.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value && *value) return value;
  }
  return {};
}

std::string lowered(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return text;
}

std::string first_word(const std::string& text) {
  std::string word;
  std::istringstream(text) >> word;
  return word;
}

bool is_on(const std::string& value) {
  const std::string word = lowered(value);
  return word == "1" || word == "on" || word == "yes" || word == "true";
}

fs::path expand_home(const std::string& path) {
  if (!path.starts_with("~/")) return path;
  const std::string home = variable({"HOME"});
  return home.empty() ? fs::path() : fs::path(home) / path.substr(2);
}

/// Empty if there is no home to put it in.
fs::path hub_home() {
  if (const auto home = variable({"HF_HOME"}); !home.empty()) return expand_home(home);
  const auto caches = variable({"XDG_CACHE_HOME"});
  return expand_home((caches.empty() ? "~/.cache" : caches) + "/huggingface");
}

}  // namespace

fs::path cache_root() {
  fs::path root = expand_home(variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}));
  if (!root.empty()) return root;
  if (hub_home().empty()) fail("HOME is not set; set HF_HOME to a folder for downloaded models");
  return hub_home() / "hub";
}

std::string endpoint() {
  std::string url = variable({"HF_ENDPOINT"});
  while (url.ends_with('/')) url.pop_back();
  return url.empty() ? "https://huggingface.co" : url;
}

std::string access_token() {
  const std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (!token.empty()) return first_word(token);
  fs::path file = expand_home(variable({"HF_TOKEN_PATH"}));
  if (file.empty() && !hub_home().empty()) file = hub_home() / "token";
  // A shared HF_HOME may hold a token that only its owner can read.
  if (access(file.c_str(), R_OK) != 0) return {};
  const std::string text = read_file(file, 4096);
  return first_word(text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text);
}

bool is_offline() { return is_on(variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})); }

bool shows_progress() {
  return isatty(STDERR_FILENO) && !is_on(variable({"HF_HUB_DISABLE_PROGRESS_BARS"}));
}

std::string system_certificates() {
  if (!variable({"SSL_CERT_FILE", "SSL_CERT_DIR"}).empty()) return {};
  // Debian's and most others', Red Hat's, and SUSE's.
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return {};
}

int read_timeout_seconds() {
  const std::string text = variable({"HF_HUB_DOWNLOAD_TIMEOUT"});
  int seconds = 30;
  std::from_chars(text.data(), text.data() + text.size(), seconds);
  return std::clamp(seconds, 1, 3600);
}

std::string proxy_for(std::string_view scheme, std::string_view host, int port) {
  const std::string name = "." + lowered(std::string(host));
  const std::string name_and_port = fmt::format("{}:{}", name, port);
  std::istringstream exceptions(lowered(variable({"no_proxy", "NO_PROXY"})));
  for (std::string entry; std::getline(exceptions, entry, ',');) {
    entry = first_word(entry);
    const std::string suffix = entry.starts_with('.') ? entry : "." + entry;
    if (entry == "*" || name.ends_with(suffix) || name_and_port.ends_with(suffix)) return {};
  }
  return scheme == "https" ? variable({"https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"})
                           : variable({"http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"});
}

}  // namespace treadle::hub
