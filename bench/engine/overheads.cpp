// What a schema, and lookup speculation on text with no repeats, take from decode speed.

#include <fmt/format.h>

#include <latch>

#include "backend/devices.h"
#include "base/error.h"
#include "base/integers.h"
#include "benchmarks.h"
#include "families/model.h"
#include "format/hub.h"
#include "text/grammar.h"

namespace treadle::bench {
namespace {

/// It never ends. Random weights close a free string only by chance, so most tokens fall in
/// strings, where masks are dearest.
constexpr const char* kSchema = R"({"type": "array", "minItems": 1000, "items": {"type": "object",
  "properties": {"id": {"type": "integer"}, "name": {"type": "string", "maxLength": 60},
    "status": {"enum": ["open", "closed", "merged"]}, "score": {"type": "number"},
    "created": {"type": "string", "format": "date-time"}, "draft": {"type": "boolean"},
    "labels": {"type": "array", "maxItems": 3, "items": {"type": "string", "maxLength": 30}},
    "summary": {"type": "string"}},
  "required": ["id", "name", "status", "score", "created", "draft", "labels", "summary"]}})";

constexpr const char* kRecord = R"([
  {
    "id": 4172,
    "name": "Resume downloads after a dropped connection",
    "status": "merged",
    "score": 0.875,
    "created": "2026-03-14T09:26:53Z",
    "draft": false,
    "labels": ["network", "good first issue"],
    "summary": "Keeps the partial file, asks the server for the \"missing\" range, and checks the hash before the file is moved into place.\nNo setting changes."
  },)";

/// With the last id of the vocabulary as the end token.
std::shared_ptr<const Grammar> compile_schema(const Tokenizer& tokenizer) {
  const GrammarCompiler compiler(tokenizer, {}, {tokenizer.size() - 1});
  std::shared_ptr<const Grammar> grammar;
  for (const auto& [name, constraint] :
       {std::pair<const char*, Constraint>{"set-up", {Constraint::Answer::regex, "a"}},
        {"any object", {Constraint::Answer::json_object}},
        {"the schema", {Constraint::Answer::json_schema, kSchema}},
        {"the schema again", {Constraint::Answer::json_schema, kSchema}}}) {
    const Stopwatch watch;
    grammar = compiler.compile(constraint);
    fmt::print("compiling, {}: {:.1f} ms\n", name, watch.seconds() * 1e3);
  }
  return grammar;
}

/// Tokens a second, from when all the sequences have their first token.
double decode_speed(Engine& engine, int sequences, int tokens, const Grammar* grammar) {
  const auto done = std::make_shared<std::latch>(sequences);
  int started = 0;
  int64_t counted = 0;
  double seconds = 0;
  std::string error;
  Stopwatch watch;
  std::vector<Submission> submissions;
  for (int i = 0; i < sequences; ++i) {
    // At this temperature, random weights never repeat themselves.
    Request request{.prompt = random_tokens(128, engine.layout().vocabulary),
                    .sampling = {.temperature = 100, .seed = i},
                    .max_tokens = tokens,
                    .mask = grammar != nullptr ? grammar->start({}) : nullptr};
    submissions.push_back(
        {make_group(std::move(request)), [&, done, first = true](const Update& update) mutable {
           if (started == sequences) counted += std::ssize(update.tokens);
           if (std::exchange(first, false) && ++started == sequences) watch = {};
           seconds = watch.seconds();
           error += update.error;
           if (update.finish) done->count_down();
         }});
  }
  engine.submit(std::move(submissions));
  done->wait();
  if (!error.empty()) fail("{}", error);
  return static_cast<double>(counted) / seconds;
}

}  // namespace

void masks(const Arguments& arguments) {
  const Tokenizer tokenizer = Tokenizer::load(arguments.file);
  const auto grammar = compile_schema(tokenizer);
  const std::vector<TokenId> tokens = tokenizer.encode(kRecord);
  std::vector<uint32_t> words(ceil_div(tokenizer.size(), 32));
  std::vector<double> times;
  double total = 0;
  for (int round = 0; round < arguments.repeats; ++round) {
    const auto mask = grammar->start({});
    for (size_t count = 0; count <= tokens.size(); ++count) {
      const Stopwatch watch;
      mask->allow(std::span(tokens).first(count), {}, words);
      total += times.emplace_back(watch.seconds() * 1e6);
    }
  }
  fmt::print("a mask of {} tokens: mean {:.0f} us, median {:.0f} us, 99% {:.0f} us\n",
             tokenizer.size(), total / static_cast<double>(times.size()), median(times),
             quantile(times, 0.99));
}

void overheads(const Arguments& arguments) {
  const Device device = resolve_device(arguments.device);
  const ModelSpec spec =
      open_random_model(resolve_model(arguments.model, {.scope = FetchScope::config})).spec;
  const Tokenizer tokenizer = Tokenizer::load(arguments.file);
  const auto grammar = compile_schema(tokenizer);
  const auto start = [&](bool lookup) {
    auto executor = make_executor(device, spec,
                                  {.max_model_len = 128 + arguments.tokens,
                                   .max_sequences = 64,
                                   .kv_cache_bytes = int64_t{8} << 30,
                                   .token_count = tokenizer.size()});
    if (!lookup) fmt::print("{}\n", executor->description());
    return Engine(std::move(executor), {.lookup_speculation = lookup,
                                        .draft_costs = estimate_draft_costs(device, spec)});
  };
  Engine plain = start(false);
  Engine lookup = start(true);

  fmt::print("sequences  plain tokens/s  with lookup  with a schema\n");
  for (const int sequences : {1, 64}) {
    // They take turns, so that a drift in the machine's speed touches them all alike.
    std::array<std::vector<double>, 3> speeds;
    for (int round = 0; round < arguments.repeats; ++round) {
      speeds[0].push_back(decode_speed(plain, sequences, arguments.tokens, nullptr));
      speeds[1].push_back(decode_speed(lookup, sequences, arguments.tokens, nullptr));
      speeds[2].push_back(decode_speed(plain, sequences, arguments.tokens, grammar.get()));
    }
    const double base = median(speeds[0]);
    fmt::print("{:9}  {:14.1f}  {:10.1f}%  {:12.1f}%\n", sequences, base,
               100 * median(speeds[1]) / base, 100 * median(speeds[2]) / base);
  }
}

}  // namespace treadle::bench
