#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "treadle/layout.h"
#include "treadle/quantization.h"
#include "treadle/sampling_params.h"
#include "treadle/types.h"

namespace treadle {

struct ChatMessage {
  std::string role;
  std::string content;
};

struct GenerateOptions {
  std::optional<SamplingParams> sampling;  ///< Absent: the checkpoint's own.
  std::optional<int> max_tokens;           ///< Absent: until the context is full.
  std::vector<std::string> stop;
};

/// A reply, or a stretch of one. Its text is whole UTF-8 characters.
struct Completion {
  std::string text;
  std::string reasoning;  ///< Of a chat.
  std::vector<TokenId> tokens;
  bool truncated = false;  ///< A limit ended it, and not the model or a stop string.
};

/// A reply that is being generated, for one thread at a time. Destroying it cancels the rest.
class ReplyStream {
 public:
  ReplyStream(ReplyStream&&) noexcept;
  ReplyStream& operator=(ReplyStream&&) noexcept;
  ~ReplyStream();

  /// Waits for the next stretch. There is none after the last. Throws if the request fails.
  std::optional<Completion> next();
  /// Waits for all that `next` has not given.
  Completion rest();

 private:
  friend class Llm;
  struct State;
  explicit ReplyStream(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

/// The whole engine: tokenizer, chat template, scheduler and cache. Safe to use from many threads.
/// Requests run together from when they are made, and it must outlive their streams.
class Llm {
 public:
  struct Response {
    int status = 0;  ///< As in HTTP.
    std::string body;
  };

  /// `model` is a checkpoint folder, a GGUF file or a name on the hub.
  explicit Llm(const std::string& model, Device device = Device::automatic,
               const ExecutorOptions& options = {}, Quantization quantization = {});
  Llm(Llm&&) noexcept;
  Llm& operator=(Llm&&) noexcept;
  ~Llm();

  ReplyStream generate(std::string_view prompt, const GenerateOptions& options = {});
  ReplyStream chat(std::span<const ChatMessage> messages, const GenerateOptions& options = {});
  /// Waits for one of the server's POST routes to answer a JSON body. Tools, structured output and
  /// log-probabilities are had this way.
  Response post(std::string path, std::string body);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace treadle
