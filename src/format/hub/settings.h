#pragma once

#include <filesystem>
#include <string>

namespace treadle::hub {

/// What the environment says about the hub, in the variables that huggingface_hub reads.
std::filesystem::path cache_root();
std::string endpoint();
std::string access_token();  ///< Empty if there is none.
bool is_offline();
bool shows_progress();
int read_timeout_seconds();
/// The system's file of trusted certificates. Empty if the environment names others, or none is
/// found. OpenSSL's own default is a path on the machine that built it.
std::string system_certificates();

/// The proxy's URL, or an empty string for a direct connection.
std::string proxy_for(std::string_view scheme, std::string_view host, int port);

}  // namespace treadle::hub
