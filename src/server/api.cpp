#include "server/api.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/anthropic.h"
#include "server/json_writer.h"
#include "server/openai_response.h"
#include "server/page.h"
#include "server/prometheus.h"
#include "server/request_memory.h"
#include "server/responses.h"
#include "server/tokenize.h"

namespace treadle {
namespace {

/// A path that takes a JSON body. It has an answer at once, or else it generates one.
struct Endpoint {
  std::string_view path;
  std::string (*answer)(Json&, const ServedModel&) = nullptr;
  ApiRequest (*read)(Json&, const ServedModel&) = nullptr;
  std::unique_ptr<BodyWriter> (*start)(Pipeline&, ApiRequest, GenerationContext) = nullptr;
};

constexpr Endpoint kEndpoints[] = {
    {.path = "/v1/chat/completions", .read = read_chat_request, .start = start_openai_reply},
    {.path = "/v1/completions", .read = read_completion_request, .start = start_openai_reply},
    {.path = "/v1/responses", .read = read_responses_request, .start = start_responses_reply},
    {.path = "/v1/messages", .read = read_anthropic_request, .start = start_anthropic_reply},
    {.path = "/v1/messages/count_tokens", .answer = count_anthropic_tokens},
    {.path = "/tokenize", .answer = tokenize},
    {.path = "/detokenize", .answer = detokenize},
};

const Endpoint& endpoint_at(const std::string& path) {
  const auto* found = std::ranges::find(kEndpoints, path, &Endpoint::path);
  if (found != std::end(kEndpoints)) return *found;
  throw Refusal(404, fmt::format("there is nothing at {:?}; try /v1/models or {}",
                                 path.substr(0, 200), kEndpoints[0].path));
}

void require_method(const HttpRequest& request, std::string_view method) {
  if (request.method != method) throw Refusal(405, fmt::format("this path takes only {}", method));
}

/// Clients escape the slash in a hub name.
std::string unescape_slashes(std::string text) {
  for (size_t at = 0; (at = text.find("%2F", at)) != std::string::npos;) text.replace(at, 3, "/");
  return text;
}

}  // namespace

Api::Api(Pipeline& pipeline, std::vector<std::string> model_names, Access access,
         ApiOptions options)
    : pipeline_(pipeline),
      options_(std::move(options)),
      model_{pipeline.text, pipeline.default_sampling, std::move(model_names),
             context_limit(pipeline.engine.layout()), options_.template_variables},
      access_(std::move(access)) {}

std::optional<HttpResponse> Api::screen(const HttpRequest& request) {
  bool answered = true;
  HttpResponse response = guard(request, [&] {
    std::optional<HttpResponse> routed = route(request);
    answered = routed.has_value();
    return std::move(routed).value_or(HttpResponse());
  });
  return answered ? std::optional(std::move(response)) : std::nullopt;
}

std::optional<HttpResponse> Api::route(const HttpRequest& request) const {
  constexpr std::string_view kModelPrefix = "/v1/models/";
  access_.check_origin(request);
  if (request.method == "OPTIONS") return HttpResponse{.body = "{}"};  // It never has a key.
  const std::string& path = request.path;
  std::optional<HttpResponse> response = public_page(path);
  if (!response) access_.authenticate(request);
  if (path == "/metrics" && !response) response = get_metrics();
  if (path == "/v1/models") response = list_models();
  if (path.starts_with(kModelPrefix)) {
    response = describe_model(unescape_slashes(path.substr(kModelPrefix.size())));
  }
  if (!response) endpoint_at(path);
  require_method(request, response ? "GET" : "POST");
  return response;
}

/// What needs no key: load balancers have none, and the page asks for one.
std::optional<HttpResponse> Api::public_page(const std::string& path) const {
  if (path == "/health" || path == "/ping") {
    if (const auto fault = pipeline_.engine.fault()) throw Refusal(503, *fault);
    return HttpResponse{.body = R"({"status":"ok"})"};
  }
  if (path == "/metrics" && options_.public_metrics) return get_metrics();
  return page_file(path);
}

HttpResponse Api::get_metrics() const {
  return {.body = prometheus_text(pipeline_, model_.names.front()),
          .content_type = "text/plain; version=0.0.4; charset=utf-8"};
}

int Api::get_tenant(const HttpRequest& request) const { return access_.authenticate(request); }

HttpResponse Api::handle(HttpRequest request, Wake wake) {
  return guard(request, [&]() -> HttpResponse {
    const Endpoint& endpoint = endpoint_at(request.path);
    Json body = parse_body(std::exchange(request.body, {}));
    if (endpoint.answer) return {.body = endpoint.answer(body, model_)};

    ApiRequest parsed = endpoint.read(body, model_);
    TextRequest& text = parsed.text;
    text.arrival = request.arrival;
    text.tenant = get_tenant(request);
    text.cache_partition = fmt::format("{}:{}", text.tenant, text.cache_partition);
    parsed.memory = options_.queue_memory.reserve(text.tenant, estimate_request_bytes(parsed));
    GenerationContext context{
        .wake = std::move(wake),
        .stop_token = request.stop_token,
        .output_budget = make_output_budget(
            parsed, options_.response_memory.reserve(text.tenant),
            /*reader_accumulates=*/!parsed.stream || endpoint.start != start_openai_reply),
        .grammar_memory = options_.queue_memory};

    const bool compiles =
        text.constraint.binds() && !pipeline_.grammars.has_compiled(text.constraint);
    auto start = [this, &endpoint, parsed = std::move(parsed),
                  context = std::move(context)]() mutable {
      const bool stream = parsed.stream;
      return HttpResponse{
          .event_stream = stream,
          .writer = endpoint.start(pipeline_, std::move(parsed), std::move(context))};
    };
    if (!compiles) return start();
    return {.deferred = [this, request, start = std::move(start)]() mutable {
      return guard(request, std::move(start));
    }};
  });
}

HttpResponse Api::refuse(const HttpRequest& request, const Refusal& refusal) {
  const auto error_body = request.path.starts_with("/v1/messages") ? anthropic_error : openai_error;
  HttpResponse response{.status = refusal.status,
                        .headers = access_.cors_headers(request),
                        .body = error_body(refusal)};
  if (refusal.status == 401) response.headers += "WWW-Authenticate: Bearer\r\n";
  if (refusal.status == 429) response.headers += "Retry-After: 1\r\n";
  return response;
}

HttpResponse Api::guard(const HttpRequest& request,
                        std::move_only_function<HttpResponse()> answer) {
  try {
    HttpResponse response = answer();
    response.headers += access_.cors_headers(request);
    return response;
  } catch (const std::exception& error) {
    return refuse(request, make_http_error(error));
  }
}

HttpResponse Api::list_models() const {
  HttpResponse response;
  JsonWriter json(response.body);
  json.object([&] {
    json.field("object", "list");
    json.key("data").array([&] {
      for (const std::string& name : model_.names) write_model(json, name);
    });
  });
  return response;
}

HttpResponse Api::describe_model(const std::string& name) const {
  model_.require_name(name);
  HttpResponse response;
  JsonWriter json(response.body);
  write_model(json, name);
  return response;
}

void Api::write_model(JsonWriter& json, const std::string& name) const {
  json.object([&] {
    json.field("id", name);
    json.field("object", "model");
    json.field("created", started_);
    json.field("owned_by", "treadle");
    json.field("max_model_len", model_.context);
  });
}

}  // namespace treadle
