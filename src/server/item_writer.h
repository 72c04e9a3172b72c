#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/json_writer.h"
#include "server/openai_request.h"
#include "server/service.h"

namespace treadle {

/// Generates one reply for a protocol in which it is a list of items: reasoning, text and calls,
/// each opened, extended and closed by named events.
class ItemWriter : public BodyWriter {
 public:
  bool advance(HttpResponse& response) final;
  void fail(HttpResponse& response, const Refusal& failure) final;
  bool is_slow() const final;

 protected:
  using Kind = ReplyDelta::Kind;

  struct Item {
    Kind kind = Kind::content;  ///< Never `arguments`: they are the text of a call.
    std::string id;             ///< Random, with no prefix.
    std::string name;           ///< Of a call's function.
    std::string text;
    bool complete = false;  ///< The model ended it, and no limit did.
  };

  /// Throws as Generation does.
  ItemWriter(Pipeline& pipeline, ApiRequest request, GenerationContext context);

  // For a stream. The item is always the last one.
  virtual void on_begin() = 0;
  virtual void on_open(const Item& item) = 0;
  virtual void on_text(const Item& item, std::string_view text) = 0;
  virtual void on_close(const Item& item) = 0;
  virtual void on_end() = 0;
  virtual void on_failure(const Refusal& failure) = 0;

  // For a reply that is not streamed.
  virtual void write_whole(JsonWriter& json) const = 0;
  virtual std::string error_body(const Refusal& failure) const = 0;

  void write_event(std::string_view type, const auto& write_members) {
    events_.append("event: ").append(type).append("\ndata: ");
    JsonWriter json(events_);
    json.object([&] {
      json.field("type", type);
      write_members(json);
    });
    events_ += "\n\n";
  }

  size_t prompt_tokens() const { return request_.text.prompts.front().size(); }

  const ApiRequest request_;
  const std::string id_ = random_id();
  std::vector<Item> items_;
  Reply reply_;  ///< All of it so far but the deltas.

 private:
  void begin();
  void add(const ReplyDelta& delta);
  void close(bool complete);

  std::string events_;
  bool begun_ = false;
  Generation generation_;
};

}  // namespace treadle
