#include "server/page.h"

#include "page_files.h"

namespace treadle {

std::optional<HttpResponse> page_file(std::string_view path) {
  // The page can load and call nothing but this server, and the browser parses no string as HTML.
  constexpr std::string_view kHeaders =
      "Content-Security-Policy: default-src 'self'; img-src data:; base-uri 'none'; "
      "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'\r\n"
      "Cache-Control: no-cache\r\n";
  const auto file = [&](std::string_view body, std::string_view type) {
    return HttpResponse{
        .headers = std::string(kHeaders), .body = std::string(body), .content_type = type};
  };
  if (path == "/") return file(kPageHtml, "text/html; charset=utf-8");
  if (path == "/page.css") return file(kPageCss, "text/css; charset=utf-8");
  if (path == "/page.js") return file(kPageJs, "text/javascript; charset=utf-8");
  return std::nullopt;
}

}  // namespace treadle
