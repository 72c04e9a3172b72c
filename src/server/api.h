#pragma once

#include <ctime>
#include <string>

#include "engine/pipeline.h"
#include "server/access.h"
#include "server/openai_request.h"
#include "server/service.h"

namespace treadle {

class JsonWriter;

struct ApiOptions {
  /// A JSON object: the template variables that a request has unless it sets them.
  std::string template_variables = "{}";
  bool public_metrics = false;  ///< /metrics needs no key.
  Budget queue_memory;          ///< For what requests hold, from parsing until they finish.
  Budget response_memory;       ///< For their output, until it has been serialised.
};

/// The server's routes. It knows nothing of sockets.
class Api : public HttpService {
 public:
  Api(Pipeline& pipeline, std::vector<std::string> model_names, Access access,
      ApiOptions options = {});

  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  int get_tenant(const HttpRequest& request) const override;
  HttpResponse handle(HttpRequest request, Wake wake) override;
  HttpResponse refuse(const HttpRequest& request, const Refusal& refusal) override;

 private:
  std::optional<HttpResponse> route(const HttpRequest& request) const;
  std::optional<HttpResponse> public_page(const std::string& path) const;
  HttpResponse get_metrics() const;
  /// What `answer` returns, or the refusal for what it throws.
  HttpResponse guard(const HttpRequest& request, std::move_only_function<HttpResponse()> answer);
  HttpResponse list_models() const;
  HttpResponse describe_model(const std::string& name) const;
  void write_model(JsonWriter& json, const std::string& name) const;

  Pipeline& pipeline_;
  ApiOptions options_;
  ServedModel model_;
  Access access_;
  std::time_t started_ = std::time(nullptr);
};

}  // namespace treadle
