#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/terminal.h"
#include "batch_output.h"
#include "commands.h"
#include "local/client.h"
#include "server/http.h"
#include "server/json_writer.h"

namespace treadle {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxBytesInFlight = size_t{64} << 20;

/// Redraws one line on a terminal. Elsewhere it prints a line now and then.
class Progress {
 public:
  explicit Progress(const ResultFile& results) : results_(results), first_(results.done()) {}
  ~Progress() { erase_line(); }

  void erase_line() const {
    if (terminal_) draw_status_line("");
  }

  void update(size_t errors) {
    const auto now = Clock::now();
    if (now - drawn_ < std::chrono::milliseconds(terminal_ ? 200 : 10'000)) return;
    drawn_ = now;
    const double rate = static_cast<double>(results_.done() - first_) /
                        std::chrono::duration<double>(now - began_).count();
    std::string text = fmt::format("{} of {} done, {} failed, {:.1f} a second", results_.done(),
                                   results_.total(), errors, rate);
    if (rate > 0) {
      const auto left = static_cast<int64_t>((results_.total() - results_.done()) / rate);
      text += fmt::format(", {}:{:02} left", left / 60, left % 60);
    }
    terminal_ ? draw_status_line(text) : print_diagnostic(text);
  }

 private:
  const ResultFile& results_;
  size_t first_;
  bool terminal_ = isatty(STDERR_FILENO) != 0;
  Clock::time_point began_ = Clock::now();
  Clock::time_point drawn_ = began_;
};

/// Keeps the engine fed from the input, and records each response as it comes.
class Batch {
 public:
  Batch(LocalServer& server, const std::string& input, std::span<const RequestKey> requests,
        ResultFile& results)
      : engine_(server.pipeline.engine),
        client_(server),
        reader_(input, kMaxBodyBytes),
        requests_(requests),
        results_(results),
        progress_(results) {}

  /// Returns how many of the records that it wrote are errors.
  size_t run() {
    const size_t window = 2 * engine_.layout().max_sequences;
    while (results_.done() < results_.total()) {
      const bool reads = next_ < results_.total() && in_flight_.size() < window &&
                         bytes_in_flight_ < kMaxBytesInFlight;
      if (reads) read_request();
      const auto pieces = client_.receive(std::chrono::milliseconds(reads ? 0 : 200));
      // What a broken device failed is not recorded, so the next run takes it up.
      if (const auto fault = engine_.fault()) {
        progress_.erase_line();
        print_diagnostic(fmt::format("treadle: {}", *fault));
        std::_Exit(1);  // Destructors would wait for a device that may never answer.
      }
      for (const LocalClient::Piece& piece : pieces) finish(piece);
      progress_.update(errors_);
    }
    return errors_;
  }

 private:
  struct Source {
    uint64_t line = 0;
    size_t bytes = 0;
    std::optional<std::string> custom_id;
  };

  void read_request() {
    const size_t request = next_++;
    const auto line = reader_.next();
    const RequestKey& key = requests_[request];
    if (!line || hash_bytes(line->text, key.duplicate_index) != key.line_hash) {
      fail("the input changed while it was being read");
    }
    if (results_.has(request)) return;
    Source source{.line = line->number, .bytes = line->text.size()};
    try {
      if (line->cut) throw Refusal(413, fmt::format("the line has over {} bytes", kMaxBodyBytes));
      const Json json = parse_body(line->text);
      const Fields fields(json);
      source.custom_id = fields.text("custom_id");
      if (key.duplicate_index > 0) fields.refuse("custom_id", "is that of an earlier line");
      fields.one_of("method", {"POST"});
      const Fields body = fields.part("body");
      if (body.get<bool>("stream").value_or(false)) body.refuse("stream", "must be false");
      client_.send(request, fields.text("url"), body.json().dump());
      bytes_in_flight_ += source.bytes;
      in_flight_.emplace(request, std::move(source));
    } catch (const Refusal& refusal) {
      record(request, source, nullptr, refusal.what());
    }
  }

  void finish(const LocalClient::Piece& response) {
    const Source source = std::move(in_flight_.extract(response.id).mapped());
    bytes_in_flight_ -= source.bytes;
    std::optional<std::string> error;
    if (response.status != 200) {
      error = Fields(parse_body(response.body)).part("error").text("message");
    }
    record(response.id, source, &response, error);
  }

  void record(size_t request, const Source& source, const LocalClient::Piece* response,
              const std::optional<std::string>& error) {
    std::string members;
    JsonWriter json(members);
    const auto object_if = [&](bool present, std::string_view name, const auto& write_members) {
      present ? json.key(name).object(write_members) : json.field(name, nullptr);
    };
    json.field("custom_id", source.custom_id);
    object_if(response != nullptr, "response", [&] {
      json.field("status_code", response->status);
      json.field("request_id", "req_" + random_id());
      json.key("body").raw(response->body);
    });
    object_if(error.has_value(), "error", [&] {
      json.field("code", response ? "request_failed" : "invalid_line");
      json.field("message", error);
      json.field("line", source.line);
    });
    results_.add(request, members);
    if (error) ++errors_;
  }

  const Engine& engine_;
  LocalClient client_;
  LineReader reader_;
  std::span<const RequestKey> requests_;
  ResultFile& results_;
  Progress progress_;
  size_t next_ = 0;
  std::unordered_map<size_t, Source> in_flight_;
  size_t bytes_in_flight_ = 0;
  size_t errors_ = 0;
};

}  // namespace

int batch(const ModelFlags& model, const BatchFlags& flags) {
  // Results go to a file, so a closed stderr pipe must not end the run.
  std::signal(SIGPIPE, SIG_IGN);
  // Both files are checked before the model is loaded.
  const std::vector<RequestKey> requests = index_requests(flags.input, model.model);
  ResultFile results(flags.output, requests, model);

  const size_t earlier = results.done();
  if (earlier > 0) {
    print_diagnostic(fmt::format("{} of {} are done already", earlier, results.total()));
  }
  size_t errors = 0;
  if (earlier < results.total()) {
    LocalServer server(model,
                       flags.model_names.empty() ? std::vector{model.model} : flags.model_names);
    results.get_identity();  // Before the files of the loaded checkpoint can be replaced.
    errors = Batch(server, flags.input, requests, results).run();
  }
  results.sync();
  print_diagnostic(fmt::format("Added to {}: {} answered, {} failed", flags.output,
                               results.total() - earlier - errors, errors));
  return 0;
}

}  // namespace treadle
