#pragma once

#include <optional>
#include <random>
#include <vector>

#include "engine/pipeline.h"

namespace treadle {

/// `prompts` requests, of which `concurrency` are in flight at a time.
struct Workload {
  int input_len = 0;
  int output_len = 0;
  int concurrency = 0;
  int prompts = 0;
  SamplingParams sampling;
};

/// The steady state: every sequence decodes and none is being prefilled.
struct DecodeRates {
  double tok_s = 0;  ///< Of all sequences together.
  double gb_s = 0;
  double distinct_experts = 0;  ///< Per routed block and step. Zero for a dense model.
};

struct Rates {
  double prefill_tok_s = 0;           ///< Until the first `concurrency` requests all have a token.
  double output_tok_s = 0;            ///< From the first request to the last token.
  double ttft_ms = 0;                 ///< The median request's.
  std::optional<DecodeRates> decode;  ///< Absent if requests end at their first token.
};

/// Runs the workload once, on fresh random prompts, detokenising as a server would.
Rates measure(Pipeline& pipeline, const Workload& workload, std::mt19937& random);

std::vector<TokenId> random_tokens(int count, int vocabulary, std::mt19937& random);
double median(std::vector<double> values);

}  // namespace treadle
