#include "format/hub/http.h"

#include <httplib.h>

#include <charconv>
#include <ctime>

#include "base/error.h"
#include "format/hub/settings.h"

namespace treadle::hub {

Url Url::parse(std::string_view text) {
  Url url;
  const size_t separator = text.find("://");
  url.scheme = text.substr(0, separator);
  if (separator == text.npos || (url.scheme != "http" && url.scheme != "https")) {
    fail("expected a URL that begins with http:// or https://, found {:.40?}", url.scheme);
  }
  text = text.substr(separator + 3);
  text = text.substr(0, text.find('#'));
  std::string_view host = text.substr(0, text.find_first_of("/?"));
  url.target = text.substr(host.size());
  if (!url.target.starts_with('/')) url.target.insert(0, "/");
  if (const size_t at = host.rfind('@'); at != host.npos) {
    url.credentials = httplib::decode_path_component(std::string(host.substr(0, at)));
    host.remove_prefix(at + 1);
  }
  url.port = url.scheme == "https" ? 443 : 80;
  if (const size_t colon = host.rfind(':'); colon != host.npos && !host.ends_with(']')) {
    const char* end = host.data() + host.size();
    const auto result = std::from_chars(host.data() + colon + 1, end, url.port);
    if (result.ptr != end || result.ec != std::errc() || url.port < 1 || url.port > 65535) {
      fail("expected a port from 1 to 65535 in {:?}", host);
    }
    host = host.substr(0, colon);
  }
  if (host.empty()) fail("a URL has no host");
  url.host = host;
  return url;
}

Url Url::follow(std::string_view location) const {
  if (location.starts_with("//")) return parse(fmt::format("{}:{}", scheme, location));
  if (location.starts_with('/')) return parse(fmt::format("{}{}", origin(), location));
  if (location.substr(0, location.find_first_of("/?")).ends_with(':')) return parse(location);
  const std::string folder = target.substr(0, target.rfind('/', target.find('?')) + 1);
  return parse(fmt::format("{}{}{}", origin(), folder, location));
}

std::string Url::origin() const { return fmt::format("{}://{}:{}", scheme, host, port); }

std::string percent_encode(const std::string& text) { return httplib::encode_uri_component(text); }

std::chrono::seconds Response::get_retry_delay() const {
  std::string text = header("Retry-After");
  if (std::tm date{}; strptime(text.c_str(), "%a, %d %b %Y %H:%M:%S GMT", &date) != nullptr) {
    return std::chrono::seconds(std::max<int64_t>(timegm(&date) - std::time(nullptr), 0));
  }
  if (text.empty() && status == 429) {
    const std::string limit = header("RateLimit");  // As in `"api";r=0;t=55`.
    if (const size_t index = limit.find(";t="); index != limit.npos) text = limit.substr(index + 3);
  }
  uint32_t seconds = 0;
  std::from_chars(text.data(), text.data() + text.size(), seconds);
  return std::chrono::seconds(seconds);
}

/// How to reach one origin. It is kept because loading the trusted certificates is slow.
struct HttpClient::Route {
  explicit Route(const Url& url) : client(url.origin()), name(url.origin()) {}

  httplib::Client client;
  std::string name;
  /// A proxy tunnels https, but reads plain http, and needs these in each such request.
  std::string target_prefix;
  httplib::Headers proxy_headers;
};

HttpClient::HttpClient(int connect_seconds, int read_seconds)
    : connect_seconds_(connect_seconds), read_seconds_(read_seconds) {}

HttpClient::~HttpClient() = default;

HttpClient::Route& HttpClient::route_to(const Url& url) {
  if (const auto known = routes_.find(url.origin()); known != routes_.end()) return *known->second;
  auto route = std::make_unique<Route>(url);
  if (!route->client.is_valid()) fail("cannot connect to {:?}", url.origin());
  route->client.set_ca_cert_path(system_certificates());
  route->client.set_connection_timeout(connect_seconds_);
  route->client.set_read_timeout(read_seconds_);
  route->client.set_payload_max_length(SIZE_MAX);

  if (std::string text = proxy_for(url.scheme, url.host, url.port); !text.empty()) {
    if (text.find("://") == text.npos) text.insert(0, "http://");
    if (!text.starts_with("http://")) fail("the proxy must be an http:// URL");
    const Url proxy = Url::parse(text);
    route->client.set_proxy(proxy.host, proxy.port);
    route->name += " through the proxy " + proxy.origin();
    const bool tunnels = url.scheme == "https";
    if (!tunnels) route->target_prefix = url.origin();
    if (const size_t colon = proxy.credentials.find(':'); colon != text.npos) {
      const std::string user = proxy.credentials.substr(0, colon);
      const std::string password = proxy.credentials.substr(colon + 1);
      if (tunnels) {
        route->client.set_proxy_basic_auth(user, password);
      } else {
        route->proxy_headers.insert(
            httplib::make_basic_authentication_header(user, password, true));
      }
    }
  }
  return *(routes_[url.origin()] = std::move(route));
}

Response HttpClient::send(const char* method, const Url& url,
                          const std::map<std::string, std::string>& headers) {
  Route& route = route_to(url);
  httplib::Headers all = route.proxy_headers;
  all.insert(headers.begin(), headers.end());
  // Unlike Get(), a stream sends the query exactly as given, which a signed URL depends on.
  const auto stream = std::make_shared<httplib::ClientImpl::StreamHandle>(
      route.client.open_stream(method, route.target_prefix + url.target, {}, all));
  if (stream->error == httplib::Error::SSLServerVerification) {
    fail("the certificate of {} is not trusted; SSL_CERT_FILE names the ones to trust", route.name);
  }
  if (stream->error == httplib::Error::SSLServerHostnameVerification) {
    fail("the certificate of {} is for another hostname", route.name);
  }
  if (!stream->is_valid()) {
    fail<TransientError>("no reply from {} ({})", route.name, httplib::to_string(stream->error));
  }
  return {
      .status = stream->response->status,
      .header = [stream](const char* name) { return stream->response->get_header_value(name); },
      .read = [stream](std::span<char> buffer) -> size_t {
        return std::max<ssize_t>(stream->read(buffer.data(), buffer.size()), 0);
      },
  };
}

}  // namespace treadle::hub
