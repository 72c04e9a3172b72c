#include "server/item_writer.h"

#include <utility>

#include "server/request_memory.h"

namespace treadle {

ItemWriter::ItemWriter(Pipeline& pipeline, ApiRequest request, GenerationContext context)
    : request_(std::move(request)), generation_(pipeline, request_.text, std::move(context)) {}

bool ItemWriter::advance(HttpResponse& response) {
  for (Reply& reply : generation_.poll()) {
    const std::optional<Refusal> failure = find_http_error(reply);
    std::vector<ReplyDelta> deltas = std::exchange(reply.deltas, {});
    reply_.append(std::move(reply));
    begin();
    for (const ReplyDelta& delta : deltas) add(delta);

    if (failure) {
      fail(response, *failure);
    } else if (reply_.update.finish) {
      close(reply_.update.finish == FinishReason::stop);
      JsonWriter json(response.body);
      request_.stream ? on_end() : write_whole(json);
    }
  }
  response.body += events_;
  events_.clear();
  return generation_.done();
}

void ItemWriter::fail(HttpResponse& response, const Refusal& failure) {
  if (request_.stream) {
    begin();
    on_failure(failure);
    response.body += std::exchange(events_, {});
  } else {
    response.status = failure.status;
    response.body = error_body(failure);
  }
}

bool ItemWriter::is_slow() const { return is_slow_to_serialise(request_, generation_); }

void ItemWriter::begin() {
  if (request_.stream && !std::exchange(begun_, true)) on_begin();
}

void ItemWriter::add(const ReplyDelta& delta) {
  const bool begins_call = delta.kind == Kind::call;
  if (delta.kind != Kind::arguments &&
      (begins_call || items_.empty() || items_.back().kind != delta.kind)) {
    close(/*complete=*/true);
    items_.push_back({delta.kind, random_id(), begins_call ? delta.text : ""});
    if (request_.stream) on_open(items_.back());
  }
  if (begins_call) return;
  items_.back().text += delta.text;
  if (request_.stream) on_text(items_.back(), delta.text);
}

void ItemWriter::close(bool complete) {
  if (items_.empty()) return;
  items_.back().complete = complete;
  if (request_.stream) on_close(items_.back());
}

}  // namespace treadle
