#pragma once

#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "base/budget.h"
#include "base/token_mask.h"
#include "text/reply_parser.h"

namespace treadle {

/// What a reply's answer and tool calls must look like. Its reasoning is always free.
struct Constraint {
  enum class Answer { any, json_object, json_schema, regex, choice, grammar };

  struct Tool {
    std::string name;
    /// The JSON schema of a strict tool's arguments. Absent: any JSON object.
    std::optional<std::string> parameters;
    bool strict = true;  ///< Otherwise a Generation drops `parameters` if they do not compile.
  };

  Answer answer = Answer::any;
  std::string source;  ///< The schema as JSON text, the regular expression, or the GBNF grammar.
  std::vector<std::string> choices;

  /// The tools that may be called: all those offered, or the one that the request names.
  std::vector<Tool> tools;
  bool call_required = false;  ///< The reply is calls, with no answer.
  bool parallel_calls = true;

  /// The reply is a chat turn in the model's format. Otherwise all of it is the answer.
  bool chat = false;

  /// Whether it asks for anything: a kind of answer, a call, or strict arguments.
  bool binds() const;
};

/// A compiled constraint. Safe to use from many threads.
class Grammar {
 public:
  virtual ~Grammar() = default;

  /// The mask for one reply, which keeps the grammar alive. It allocates no parser state until it
  /// is used. The end of the prompt tells whether the reply begins inside its reasoning.
  std::shared_ptr<TokenMask> start(std::span<const TokenId> prompt) const {
    return start(prompt, Reservation());
  }
  /// The mask charges `memory` for parser state beyond what an unambiguous grammar needs.
  virtual std::shared_ptr<TokenMask> start(std::span<const TokenId> prompt,
                                           Reservation memory) const = 0;
  /// Charges the grammar's own size to `budget`, once for all who hold the result at the same time.
  /// Throws as `Budget::reserve` does.
  virtual std::shared_ptr<Reservation> reserve_memory(const Budget& budget, int tenant) const = 0;
};

/// Compiles constraints for one model, and keeps the latest. Safe to use from many threads.
class GrammarCompiler {
 public:
  /// Does no work until a constraint comes. The tokenizer must outlive it and all that it makes.
  GrammarCompiler(const Tokenizer& tokenizer, ReplyFormat format, std::vector<TokenId> end_tokens);
  ~GrammarCompiler();

  /// Can take a second, so keep it off any thread that others wait for. Throws InvalidArgument,
  /// naming the cause, if the constraint is malformed, too large, or cannot be enforced in full.
  /// Throws Error once `stop_token` is stopped. Concurrent calls with equal constraints share one
  /// compilation, which is cancelled when all of them are stopped.
  std::shared_ptr<const Grammar> compile(const Constraint& constraint,
                                         const std::stop_token& stop_token = {}) const;
  /// Whether `compile` would return a cached grammar. Linear in the bytes of `constraint`.
  bool has_compiled(const Constraint& constraint) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace treadle
