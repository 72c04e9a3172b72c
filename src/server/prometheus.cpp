#include "server/prometheus.h"

#include <fmt/format.h>

namespace treadle {
namespace {

class Exposition {
 public:
  explicit Exposition(std::string_view model_name)
      : labels_(fmt::format(R"(engine="0",model_name={:?})", model_name)) {}

  void describe(std::string_view name, std::string_view type, std::string_view help) {
    text += fmt::format("# HELP vllm:{0} {1}\n# TYPE vllm:{0} {2}\n", name, help, type);
  }

  /// `labels` are further ones, each with a comma before it.
  void sample(std::string_view name, auto value, std::string_view labels = "") {
    text += fmt::format("vllm:{}{{{}{}}} {}\n", name, labels_, labels, value);
  }

  void gauge(std::string_view name, std::string_view help, double value,
             std::string_view labels = "") {
    describe(name, "gauge", help);
    sample(name, value, labels);
  }

  void counter(std::string_view name, std::string_view help, int64_t value) {
    describe(name, "counter", help);
    sample(name, value);
  }

  void histogram(const std::string& name, std::string_view help, const Histogram& histogram) {
    describe(name, "histogram", help);
    int64_t count = 0;
    for (size_t i = 0; i < histogram.counts.size(); ++i) {
      count += histogram.counts[i];
      sample(name + "_bucket", count, fmt::format(R"(,le="{}")", bound(histogram, i)));
    }
    sample(name + "_sum", histogram.sum);
    sample(name + "_count", count);
  }

  std::string text;

 private:
  /// Spelt as Python's client spells it, since queries match the label as text.
  static std::string bound(const Histogram& histogram, size_t index) {
    if (index == histogram.bounds.size()) return "+Inf";
    const std::string digits = fmt::format("{}", histogram.bounds[index]);
    return digits.find('.') == std::string::npos ? digits + ".0" : digits;
  }

  std::string labels_;
};

void write_engine(Exposition& out, const EngineStats& stats, const Layout& layout) {
  out.gauge("num_requests_running", "Sequences that hold a place in the cache.", stats.running);
  out.gauge("num_requests_waiting", "Sequences in the queue.", stats.waiting);
  out.gauge("kv_cache_usage_perc", "The share of pages that running sequences hold, from 0 to 1.",
            1.0 * stats.used_pages / layout.page_count);
  out.gauge(
      "cache_config_info", "The cache's page size and page count.", 1,
      fmt::format(R"(,block_size="{}",num_gpu_blocks="{}")", layout.page_size, layout.page_count));
  out.counter("prompt_tokens_total", "Prompt tokens, cached or not.", stats.prompt_tokens);
  out.counter("generation_tokens_total", "Generated tokens.", stats.generated_tokens);
  out.counter("prefix_cache_queries_total", "Tokens sought in the cache.", stats.prompt_tokens);
  out.counter("prefix_cache_hits_total", "Tokens found in the cache.", stats.cached_tokens);
  out.counter("num_preemptions_total", "Sequences put back in the queue.", stats.preemptions);
  out.counter("spec_decode_num_drafts_total", "Runs of drafted tokens.", stats.drafts);
  out.counter("spec_decode_num_draft_tokens_total", "Drafted tokens.", stats.drafted_tokens);
  out.counter("spec_decode_num_accepted_tokens_total", "Drafts kept.", stats.accepted_tokens);
}

void write_requests(Exposition& out, const RequestTotals& totals) {
  out.describe("request_success_total", "counter", "Finished requests.");
  for (const auto& [reason, name] : {std::pair{FinishReason::stop, "stop"},
                                     {FinishReason::length, "length"},
                                     {FinishReason::cancelled, "abort"},
                                     {FinishReason::error, "error"}}) {
    out.sample("request_success_total", totals.finished.at(static_cast<size_t>(reason)),
               fmt::format(R"(,finished_reason="{}")", name));
  }
  out.histogram("time_to_first_token_seconds", "From arrival to the first token.",
                totals.first_token);
  out.histogram("inter_token_latency_seconds", "From one output to the next.",
                totals.between_tokens);
  out.histogram("request_time_per_output_token_seconds", "Each request's mean time per token.",
                totals.per_token);
  out.histogram("request_queue_time_seconds", "The wait for a place in the cache.", totals.queue);
  out.histogram("request_prefill_time_seconds", "The rest of the wait for a token.",
                totals.prefill);
  out.histogram("request_inference_time_seconds", "Prefill and decode together.", totals.inference);
  out.histogram("request_decode_time_seconds", "From the first token to the last.", totals.decode);
  out.histogram("e2e_request_latency_seconds", "From arrival to the end.", totals.end_to_end);
  out.histogram("request_prompt_tokens", "Tokens in each prompt.", totals.prompt_tokens);
  out.histogram("request_generation_tokens", "Tokens in each reply.", totals.generated_tokens);
}

}  // namespace

std::string prometheus_text(const Pipeline& pipeline, std::string_view model_name) {
  Exposition out(model_name);
  write_engine(out, pipeline.engine.stats(), pipeline.engine.layout());
  write_requests(out, pipeline.metrics.totals());
  return std::move(out.text);
}

}  // namespace treadle
