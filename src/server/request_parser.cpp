#include "server/request_parser.h"

#include <boost/beast/core/string.hpp>
#include <new>

#include "server/http.h"

namespace treadle {

using boost::beast::iequals;

RequestParser::RequestParser() {
  header_limit(kMaxHeadBytes);
  body_limit(kMaxBodyBytes);
}

void RequestParser::check_codings() const {
  if (has_unknown_transfer_coding_) {
    throw Refusal(400, "Transfer-Encoding can only be chunked, in HTTP/1.1");
  }
  if (has_content_coding_) {
    throw Refusal(415, "Content-Encoding is not supported: send the body uncompressed");
  }
}

void RequestParser::on_request_impl(boost::beast::http::verb method, StringView method_name,
                                    StringView target, int http_version, ErrorCode& /*error*/) {
  is_head_request = method == boost::beast::http::verb::head;
  request.method = is_head_request ? "GET" : method_name;
  request.path = target.substr(0, target.find('?'));
  version = http_version;
}

void RequestParser::on_field_impl(Field field, StringView name, StringView value,
                                  ErrorCode& /*error*/) {
  const auto store_first = [&](std::string& target) {
    if (target.empty()) target = value;
  };
  switch (field) {
    case Field::host:
      return store_first(request.host);
    case Field::origin:
      return store_first(request.origin);
    case Field::authorization:
      return store_first(request.authorization);
    case Field::access_control_request_headers:
      return store_first(request.requested_headers);
    case Field::expect:
      expects_continue = iequals(value, "100-continue");
      return;
    case Field::transfer_encoding:
      has_unknown_transfer_coding_ |= !iequals(value, "chunked") || version < 11;
      return;
    case Field::content_encoding:
      has_content_coding_ |= !value.empty() && !iequals(value, "identity");
      return;
    default:
      if (iequals(name, "x-api-key")) store_first(request.api_key);
  }
}

size_t RequestParser::on_body_impl(StringView data, ErrorCode& error) {
  try {
    request.body += data;
  } catch (const std::bad_alloc&) {
    // An exception would pass through Beast's handler and end the network thread.
    error = make_error_code(boost::system::errc::not_enough_memory);
  }
  return data.size();
}

}  // namespace treadle
