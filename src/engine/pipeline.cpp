#include "engine/pipeline.h"

#include <algorithm>
#include <utility>

namespace treadle {
namespace {

/// Null if the constraint asks for nothing.
std::shared_ptr<const Grammar> compile(const GrammarCompiler& grammars, Constraint constraint,
                                       const std::stop_token& stop_token) {
  if (!constraint.binds()) return nullptr;
  try {
    return grammars.compile(constraint, stop_token);
  } catch (const InvalidArgument&) {
    bool loosened = false;
    for (Constraint::Tool& tool : constraint.tools) {
      if (!tool.strict && std::exchange(tool.parameters, std::nullopt)) loosened = true;
    }
    if (!loosened) throw;
    return grammars.compile(constraint, stop_token);
  }
}

/// The highest `min_tokens` that a request allows. The checkpoint's default yields to it.
int get_max_min_tokens(const Pipeline& pipeline, const TextRequest& request) {
  if (request.constraint.binds()) return 0;
  const int context = context_limit(pipeline.engine.layout());
  int64_t limit = request.max_tokens.value_or(context);
  for (const auto& prompt : request.prompts) limit = std::min(limit, context - std::ssize(prompt));
  return static_cast<int>(std::max<int64_t>(limit, 0));
}

std::shared_ptr<const RequestGroup> make_engine_request(const Pipeline& pipeline,
                                                        const TextRequest& request,
                                                        const GenerationContext& context) {
  RequestGroup group{.prompts = request.prompts,
                     .n = request.n,
                     .sampling = request.sampling,
                     .max_tokens = request.max_tokens,
                     .prompt_logprobs = request.prompt_logprobs,
                     .cache_partition = request.cache_partition,
                     .model_logit_bias = pipeline.model_logit_bias,
                     .tenant = request.tenant};
  if (!request.ignore_eos) group.end_tokens = pipeline.text.end_tokens();
  if (group.sampling.min_tokens == pipeline.default_sampling.min_tokens) {
    group.sampling.min_tokens =
        std::min(group.sampling.min_tokens, get_max_min_tokens(pipeline, request));
  }
  validate(group, pipeline.engine.layout());  // Before any time goes into compiling.
  if (auto grammar = compile(pipeline.grammars, request.constraint, context.stop_token)) {
    group.make_mask = [grammar, budget = context.grammar_memory, tenant = request.tenant,
                       memory = grammar->reserve_memory(context.grammar_memory, request.tenant)](
                          std::span<const TokenId> prompt) {
      return grammar->start(prompt, budget.reserve(tenant));
    };
  }
  return std::make_shared<const RequestGroup>(std::move(group));
}

}  // namespace

Generation::Generation(Pipeline& pipeline, const TextRequest& request, GenerationContext context)
    : pipeline_(pipeline),
      settings_(request.reply),
      request_(make_engine_request(pipeline, request, context)),
      updates_(std::make_shared<UpdateQueue>(pipeline.text.tokenizer(), *request_,
                                             std::move(context.output_budget),
                                             std::move(context.wake))),
      choices_(request_->get_choice_count()),
      unfinished_(choices_.size()) {
  const std::vector<RequestId> ids = pipeline.engine.submit(
      {{request_, [updates = updates_](Update update) { updates->push(std::move(update)); }}});
  for (int index = 0; index < std::ssize(ids); ++index) {
    choices_[index].id = ids[index];
    choices_[index].progress = {.arrival = request.arrival,
                                .prompt_tokens = request_->get_prompt(index).size()};
  }
}

Generation::~Generation() {
  updates_->close();
  for (Choice& choice : choices_) {
    if (choice.finished) continue;
    pipeline_.engine.cancel(choice.id);
    pipeline_.metrics.record(choice.progress, {.finish = FinishReason::cancelled});
  }
}

std::vector<Reply> Generation::poll(std::chrono::milliseconds timeout) {
  std::vector<Reply> replies;
  for (Update& update : updates_->pop_all(timeout)) {
    const int index = update.choice;
    Choice& choice = choices_[index];
    if (choice.finished) continue;
    if (!choice.decoder) {
      choice.decoder = std::make_unique<ReplyDecoder>(pipeline_.text, settings_, stops_,
                                                      request_->get_prompt(index),
                                                      request_->sampling.min_tokens);
    }
    Reply& reply = replies.emplace_back(choice.decoder->push(std::move(update)));
    reply.choice = index;
    pipeline_.metrics.record(choice.progress, reply.update);
    if (reply.update.finish) {
      // A stop string, or a reader that fell behind, ends the reply while the engine runs on.
      pipeline_.engine.cancel(choice.id);
      choice.decoder.reset();
      choice.finished = true;
      --unfinished_;
    }
  }
  return replies;
}

}  // namespace treadle
