#include "text/tool_results.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace treadle {
namespace {

using namespace jinja;

constexpr const char* kMissingResult = "No result was provided.";

/// A message that is not a tool message, and the tool messages that belong after it.
struct Exchange {
  Dict message;
  std::vector<std::vector<Dict>> results_by_call;
  std::vector<Dict> unmatched_results;
};

struct CallIndex {
  size_t exchange_index = 0;
  size_t call_index = 0;
};

/// The calls with one id in consecutive assistant messages, and the results with that id.
struct CallGroup {
  size_t turn_index = 0;  ///< Equal for consecutive assistant messages.
  std::vector<CallIndex> calls;
  std::vector<Dict> results;
  size_t answer_count = 0;  ///< Of assistant messages without calls before the last result.
};

/// Empty if `id` is undefined.
std::string format_id(const Value& id) { return std::string(to_string(id).as_view()); }

/// Pairs results with calls in order. With too few results, the earliest messages get none.
void assign_results(CallGroup group, std::vector<Exchange>& exchanges) {
  const std::vector<CallIndex>& calls = group.calls;
  if (group.results.empty()) return;
  size_t next = calls.size() - std::min(calls.size(), group.results.size());
  while (next > 0 && calls[next - 1].exchange_index == calls[next].exchange_index) --next;
  for (Dict& result : group.results) {
    const auto [exchange_index, call_index] = calls[std::min(next++, calls.size() - 1)];
    exchanges[exchange_index].results_by_call[call_index].push_back(std::move(result));
  }
}

/// The first exchange has no message: it holds the tool messages that start the conversation.
std::vector<Exchange> match_results_by_id(std::vector<Dict> messages) {
  std::vector<Exchange> exchanges(1);
  std::map<std::string, CallGroup> groups_by_id;
  size_t turn_index = 0;
  size_t answer_count = 0;
  const auto accepts_result = [&](const CallGroup& group) {
    return group.results.size() < group.calls.size() || group.answer_count == answer_count;
  };
  for (Dict& message : messages) {
    const Value role = message.get("role");
    if (role != "assistant") ++turn_index;
    if (role == "tool") {
      const auto found = groups_by_id.find(format_id(message.get("tool_call_id")));
      if (found != groups_by_id.end() && accepts_result(found->second)) {
        found->second.results.push_back(std::move(message));
        found->second.answer_count = answer_count;
      } else {
        exchanges.back().unmatched_results.push_back(std::move(message));
      }
      continue;
    }
    const Items calls(message.get("tool_calls"));
    if (calls.size() == 0 && role == "assistant") ++answer_count;
    for (size_t i = 0; i < calls.size(); ++i) {
      const std::string id = format_id(calls.begin()[i].as_dict().get("id"));
      if (id.empty()) continue;
      CallGroup& group = groups_by_id[id];
      if (group.turn_index != turn_index) {
        assign_results(std::exchange(group, {turn_index}), exchanges);
      }
      group.calls.push_back({exchanges.size(), i});
    }
    exchanges.push_back({std::move(message), std::vector<std::vector<Dict>>(calls.size())});
  }
  for (auto& [id, group] : groups_by_id) assign_results(std::move(group), exchanges);
  return exchanges;
}

void match_results_by_position(Exchange& exchange) {
  auto next = exchange.unmatched_results.begin();
  for (std::vector<Dict>& results : exchange.results_by_call) {
    if (results.empty() && next != exchange.unmatched_results.end()) {
      results.push_back(std::move(*next++));
    }
  }
  exchange.unmatched_results.erase(exchange.unmatched_results.begin(), next);
}

/// Replaces missing and repeated ids. The new ones have nine characters, as Mistral's templates
/// require.
std::vector<Value> assign_distinct_ids(const Value& calls) {
  std::vector<Value> distinct;
  std::set<std::string> used_ids{""};
  size_t generated_count = 0;
  for (const Value& given : calls.as_list().items) {
    Dict call = given.as_dict();
    for (std::string id = format_id(call.get("id")); !used_ids.insert(id).second;) {
      id = fmt::format("call{:05}", generated_count++);
      call.set("id", Text(id));
    }
    distinct.emplace_back(std::move(call));
  }
  return distinct;
}

Dict join_results(std::vector<Dict> results, const Value& call) {
  if (results.empty()) results.push_back({{"role", "tool"}, {"content", kMissingResult}});
  if (results.size() > 1) {
    std::vector<Value> contents;
    contents.reserve(results.size());
    for (const Dict& result : results) contents.push_back(result.get("content"));
    results[0].set("content", join(contents, Text("\n\n")));
  }
  results[0].set("tool_call_id", call.as_dict().get("id"));
  return std::move(results[0]);
}

void append_result(Dict result, bool is_rendered, std::vector<Dict>& out) {
  if (!is_rendered) result.set("role", "user");
  if (is_rendered || out.empty() || out.back().get("role") != "user") {
    out.push_back(std::move(result));
    return;
  }
  // Some templates require roles to alternate. Releasing the content lets it grow in place.
  Value content = out.back().get("content");
  out.back().set("content", Value());
  content.append_text(Text("\n\n"));
  content.append_text(result.get("content").as_text());
  out.back().set("content", std::move(content));
}

void append_calls(Exchange& exchange, const MessageShape& shape, std::vector<Dict>& out) {
  const std::vector<Value> calls = assign_distinct_ids(exchange.message.get("tool_calls"));
  const Dict empty_message{{"role", "assistant"}, {"content", ""}};
  Dict message = std::move(exchange.message);
  if (shape.separate_call_text && message.get("content").truthy()) {
    out.push_back(std::exchange(message, empty_message).copy_without("tool_calls"));
  }
  const size_t calls_per_message = shape.parallel_calls ? calls.size() : 1;
  for (size_t begin = 0; begin < calls.size(); begin += calls_per_message) {
    size_t end = begin + calls_per_message;
    message.set("tool_calls", List{{calls.begin() + begin, calls.begin() + end}});
    out.push_back(std::exchange(message, empty_message));
    while (end > begin && exchange.results_by_call[end - 1].empty()) --end;
    for (size_t i = begin; i < end; ++i) {
      append_result(join_results(std::move(exchange.results_by_call[i]), calls[i]),
                    shape.tool_results, out);
    }
  }
}

}  // namespace

std::vector<Dict> order_tool_results(std::vector<Dict> messages, const MessageShape& shape) {
  std::vector<Dict> out;
  for (Exchange& exchange : match_results_by_id(std::move(messages))) {
    const bool has_calls = !exchange.results_by_call.empty();
    if (has_calls) {
      match_results_by_position(exchange);
      append_calls(exchange, shape, out);
    } else if (!exchange.message.entries().empty()) {
      out.push_back(std::move(exchange.message));
    }
    for (Dict& result : exchange.unmatched_results) {
      append_result(std::move(result), has_calls ? shape.tool_results : shape.orphan_results, out);
    }
  }
  return out;
}

}  // namespace treadle
