#include "server/service.h"

#include "engine/reply.h"

namespace treadle {
namespace {

int get_status(ErrorKind kind) {
  return kind == ErrorKind::invalid_request ? 400 : kind == ErrorKind::overloaded ? 429 : 500;
}

}  // namespace

Refusal make_http_error(const std::exception& error) {
  if (const auto* http_error = dynamic_cast<const Refusal*>(&error)) return *http_error;
  return {get_status(get_failure(error).error_kind), error.what()};
}

std::optional<Refusal> find_http_error(const Reply& reply) {
  return reply.failure().transform([&](const std::string& message) {
    return Refusal(get_status(reply.update.error_kind), message);
  });
}

}  // namespace treadle
