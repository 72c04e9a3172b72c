#pragma once

#include <boost/beast/http/basic_parser.hpp>
#include <string>

#include "server/service.h"

namespace treadle {

/// Parses one HTTP request. It stores only the fields that the server reads, and its body grows as
/// bytes arrive, so its memory is at most about twice that of the input.
class RequestParser final : public boost::beast::http::basic_parser<true> {
 public:
  RequestParser();

  /// Throws a Refusal if the body has a coding that is not supported. Beast reads a request with an
  /// unknown transfer coding as if it had no body, and would take that body for the next request.
  void check_codings() const;

  HttpRequest request;
  int version = 11;  ///< 10 or 11.
  bool is_head_request = false;
  bool expects_continue = false;

 private:
  using ErrorCode = boost::beast::error_code;
  using Field = boost::beast::http::field;
  using StringView = boost::beast::string_view;

  void on_request_impl(boost::beast::http::verb method, StringView method_name, StringView target,
                       int http_version, ErrorCode& error) override;
  void on_field_impl(Field field, StringView name, StringView value, ErrorCode& error) override;
  size_t on_body_impl(StringView data, ErrorCode& error) override;
  size_t on_chunk_body_impl(uint64_t /*remaining*/, StringView data, ErrorCode& error) override {
    return on_body_impl(data, error);
  }
  void on_response_impl(int, StringView, int, ErrorCode&) override {}
  void on_trailer_field_impl(Field, StringView, StringView, ErrorCode&) override {}
  void on_header_impl(ErrorCode&) override {}
  void on_body_init_impl(const boost::optional<uint64_t>&, ErrorCode&) override {}
  void on_chunk_header_impl(uint64_t, StringView, ErrorCode&) override {}
  void on_finish_impl(ErrorCode&) override {}

  bool has_unknown_transfer_coding_ = false;
  bool has_content_coding_ = false;
};

}  // namespace treadle
