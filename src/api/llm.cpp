#include "treadle/llm.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "local/client.h"

namespace treadle {
namespace {

constexpr std::chrono::seconds kPatience{1};

TextRequest text_request(const Pipeline& pipeline, std::vector<TokenId> prompt, bool chat,
                         const GenerateOptions& options) {
  return {.prompts = {std::move(prompt)},
          .sampling = options.sampling.value_or(pipeline.default_sampling),
          .max_tokens = options.max_tokens,
          .reply = {.chat = chat, .stop = options.stop}};
}

}  // namespace

struct ReplyStream::State {
  State(Pipeline& pipeline, const TextRequest& request) : generation(pipeline, request) {}

  Generation generation;
};

ReplyStream::ReplyStream(std::unique_ptr<State> state) : state_(std::move(state)) {}
ReplyStream::ReplyStream(ReplyStream&&) noexcept = default;
ReplyStream& ReplyStream::operator=(ReplyStream&&) noexcept = default;
ReplyStream::~ReplyStream() = default;

std::optional<Completion> ReplyStream::next() {
  while (!state_->generation.done()) {
    const std::vector<Reply> replies = state_->generation.poll(kPatience);
    if (replies.empty()) continue;
    const Reply& reply = replies.front();
    if (const auto failure = reply.failure()) fail("{}", *failure);
    return Completion{.text = reply.text(),
                      .reasoning = reply.text(ReplyDelta::Kind::reasoning),
                      .tokens = reply.update.tokens,
                      .truncated = reply.update.finish == FinishReason::length};
  }
  return std::nullopt;
}

Completion ReplyStream::rest() {
  Completion whole;
  while (const auto stretch = next()) {
    whole.text += stretch->text;
    whole.reasoning += stretch->reasoning;
    whole.tokens.insert(whole.tokens.end(), stretch->tokens.begin(), stretch->tokens.end());
    whole.truncated = stretch->truncated;
  }
  return whole;
}

struct Llm::State : LocalServer {
  using LocalServer::LocalServer;
};

Llm::Llm(const std::string& model, Device device, const ExecutorOptions& options,
         Quantization quantization)
    : state_(std::make_unique<State>(
          ModelFlags{
              .model = model, .device = device, .quantization = quantization, .executor = options},
          std::vector{model})) {}
Llm::Llm(Llm&&) noexcept = default;
Llm& Llm::operator=(Llm&&) noexcept = default;
Llm::~Llm() = default;

ReplyStream Llm::generate(std::string_view prompt, const GenerateOptions& options) {
  Pipeline& pipeline = state_->pipeline;
  auto tokens = pipeline.text.tokenizer().encode(prompt, {.add_special_tokens = true});
  return ReplyStream(std::make_unique<ReplyStream::State>(
      pipeline, text_request(pipeline, std::move(tokens), /*chat=*/false, options)));
}

ReplyStream Llm::chat(std::span<const ChatMessage> messages, const GenerateOptions& options) {
  Pipeline& pipeline = state_->pipeline;
  auto json = Json::array();
  for (const auto& [role, content] : messages) {
    json.push_back({{"role", role}, {"content", content}});
  }
  auto tokens = pipeline.text.encode_chat({.messages = &json});
  return ReplyStream(std::make_unique<ReplyStream::State>(
      pipeline, text_request(pipeline, std::move(tokens), /*chat=*/true, options)));
}

Llm::Response Llm::post(std::string path, std::string body) {
  LocalClient client(*state_);
  client.send(0, std::move(path), std::move(body));
  Response response;
  while (true) {
    for (const LocalClient::Piece& piece : client.receive(kPatience)) {
      response.status = piece.status;
      response.body += piece.body;
      if (piece.last) return response;
    }
  }
}

}  // namespace treadle
