#include "text/grammar.h"

#include <algorithm>
#include <iterator>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/machine.h"
#include "text/grammar/grammar_cache.h"
#include "text/grammar/grammar_mask.h"
#include "text/grammar/metered_xgrammar.h"
#include "text/grammar/reply_rules.h"
#include "text/grammar/rules.h"
#include "text/grammar/work_budget.h"
#include "text/tokenizer/unicode.h"

namespace treadle {
namespace {

using grammar::GrammarCache;
using grammar::WorkBudget;

constexpr size_t kMaxSourceBytes = 256 << 10;
constexpr size_t kMaxTools = 256;
constexpr int kMaxCompileThreads = 8;
constexpr WorkBudget::Limits kCompileLimits{
    .max_work_units = 30'000 * grammar::kUnitsPerMillisecond,
    .max_bytes = 512 << 20,
    .error_message = grammar::kTooLargeMessage};

class CompiledGrammar final : public Grammar {
 public:
  /// `chat` is null if the reply is no chat turn.
  CompiledGrammar(xgrammar::CompiledGrammar grammar, const grammar::ReplyRules* chat)
      : grammar_(std::move(grammar)), chat_(chat ? std::optional(*chat) : std::nullopt) {}

  std::shared_ptr<TokenMask> start(std::span<const TokenId> prompt,
                                   Reservation memory) const override {
    return std::make_shared<grammar::GrammarMask>(
        grammar_, chat_ ? chat_->written_by(prompt) : grammar::Opening(), std::move(memory));
  }

  std::shared_ptr<Reservation> reserve_memory(const Budget& budget, int tenant) const override {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<Reservation> memory = memory_.lock();
    if (!memory)
      memory_ = memory = std::make_shared<Reservation>(budget.reserve(tenant, byte_count_));
    return memory;
  }

 private:
  xgrammar::CompiledGrammar grammar_;
  std::optional<grammar::ReplyRules> chat_;
  const int64_t byte_count_ = static_cast<int64_t>(grammar_.MemorySizeBytes());
  mutable std::mutex mutex_;
  mutable std::weak_ptr<Reservation> memory_;
};

xgrammar::TokenizerInfo convert_vocabulary(const Tokenizer& tokenizer,
                                           std::span<const TokenId> markers) {
  xgrammar::std::vector<std::string> texts(tokenizer.size());
  for (TokenId token = 0; token < tokenizer.size(); ++token) {
    if (!tokenizer.is_special(token)) texts[token] = tokenizer.bytes(token);
  }
  // No text holds this byte, so only their ids can match.
  for (const TokenId token : markers) texts[token] = fmt::format("\xff{}.", token);
  return {texts, xgrammar::VocabType::RAW, std::nullopt, xgrammar::std::vector<int32_t>()};
}

/// Equal only for constraints that have the same grammar.
std::string make_cache_key(const Constraint& constraint) {
  std::string key = fmt::format("{} {} {} {} {} ", std::to_underlying(constraint.answer),
                                constraint.call_required, constraint.parallel_calls,
                                constraint.chat, constraint.choices.size());
  const auto append_text = [&](std::string_view text) {
    fmt::format_to(std::back_inserter(key), "{}:{}", text.size(), text);
  };
  append_text(constraint.source);
  std::ranges::for_each(constraint.choices, append_text);
  for (const auto& tool : constraint.tools) {
    key += tool.parameters ? '+' : '-';
    append_text(tool.name);
    if (tool.parameters) append_text(*tool.parameters);
  }
  return key;
}

void check_size(const Constraint& constraint) {
  if (constraint.tools.size() > kMaxTools) {
    fail<InvalidArgument>("at most {} tools can be enforced, but there are {}", kMaxTools,
                          constraint.tools.size());
  }
  size_t bytes = std::ranges::count(constraint.choices, std::string_view());
  const auto add = [&](const std::string& text) {
    bytes += text.size();
    if (bytes > kMaxSourceBytes) {
      fail<InvalidArgument>("a constraint can have at most {} bytes", kMaxSourceBytes);
    }
    if (tokenizer::valid_length(text) < text.size()) {
      fail<InvalidArgument>("the constraint is not valid UTF-8");
    }
  };
  add(constraint.source);
  std::ranges::for_each(constraint.choices, add);
  for (const auto& tool : constraint.tools) add(tool.name + tool.parameters.value_or(""));
}

}  // namespace

bool Constraint::binds() const {
  return answer != Answer::any || call_required ||
         std::ranges::any_of(tools, [](const Tool& tool) { return tool.parameters.has_value(); });
}

struct GrammarCompiler::State {
  const xgrammar::TokenizerInfo& get_vocabulary() {
    const std::scoped_lock lock(vocabulary_mutex);
    if (!vocabulary) vocabulary = convert_vocabulary(tokenizer, replies.markers());
    return *vocabulary;
  }

  GrammarCache::Result compile_uncached(const Constraint& constraint,
                                        const std::stop_token& stop_token) {
    const std::string ebnf =
        WorkBudget({}, stop_token).run([&] { return replies.print(constraint); });
    const auto info = WorkBudget({}, stop_token).run([&] { return get_vocabulary(); });
    const int thread_count = std::clamp(usable_processors() / 2, 1, kMaxCompileThreads);
    WorkBudget budget(kCompileLimits, stop_token);
    const xgrammar::CompiledGrammar compiled = budget.run([&] {
      return xgrammar::GrammarCompiler(info, thread_count, /*cache_enabled=*/false)
          .CompileGrammar(xgrammar::Grammar::FromEBNF(ebnf));
    });
    budget.check_limits();
    return {std::make_shared<CompiledGrammar>(compiled, constraint.chat ? &replies : nullptr),
            compiled.MemorySizeBytes()};
  }

  const Tokenizer& tokenizer;
  grammar::ReplyRules replies;
  std::mutex vocabulary_mutex;
  std::optional<xgrammar::TokenizerInfo> vocabulary;
  GrammarCache cache;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, ReplyFormat format,
                                 std::vector<TokenId> end_tokens)
    : state_(new State{tokenizer, {tokenizer, std::move(format), std::move(end_tokens)}}) {}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const Constraint& constraint,
                                                        const std::stop_token& stop_token) const {
  check_size(constraint);
  return state_->cache.get_or_compile(
      make_cache_key(constraint),
      std::bind_front(&State::compile_uncached, state_.get(), constraint), stop_token);
}

bool GrammarCompiler::has_compiled(const Constraint& constraint) const {
  try {
    check_size(constraint);
    return state_->cache.contains_grammar(make_cache_key(constraint));
  } catch (const InvalidArgument&) {
    return false;
  }
}

}  // namespace treadle
