#pragma once

#include <latch>
#include <memory>
#include <utility>
#include <vector>

#include "engine/engine.h"

namespace treadle::test {

/// The sum of a request's updates.
struct Reply : Update {
  void add(const Update& update) {
    const auto append = [](auto& all, const auto& more) {
      all.insert(all.end(), more.begin(), more.end());
    };
    append(tokens, update.tokens);
    append(logprobs, update.logprobs);
    append(prompt_logprobs, update.prompt_logprobs);
    cached_tokens = update.cached_tokens;
    finish = update.finish;
    error = update.error;
  }
};

/// Submits requests together and waits for them all.
inline std::vector<Reply> run_all(Engine& engine, std::vector<Request> requests) {
  std::vector<Reply> replies(requests.size());
  const auto done = std::make_shared<std::latch>(std::ssize(requests));
  std::vector<Submission> submissions;
  submissions.reserve(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    submissions.push_back(
        {make_group(std::move(requests[i])), [&replies, done, i](const Update& update) {
           replies[i].add(update);
           if (update.finish) done->count_down();
         }});
  }
  engine.submit(std::move(submissions));
  done->wait();
  return replies;
}

}  // namespace treadle::test
