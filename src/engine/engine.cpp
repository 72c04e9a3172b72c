#include "engine/engine.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <random>
#include <thread>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "engine/mask_runner.h"
#include "engine/model_drafter.h"
#include "schedule/lookup_drafter.h"
#include "schedule/scheduler.h"

namespace treadle {
namespace {

using Clock = std::chrono::steady_clock;

std::unique_ptr<Drafter> make_model_drafter(const Layout& target, const EngineOptions& options,
                                            std::unique_ptr<Executor> draft_executor) {
  if (!draft_executor) return nullptr;
  if (const int vocabulary = draft_executor->layout().vocabulary; vocabulary != target.vocabulary) {
    fail<InvalidArgument>("the draft model has a vocabulary of {} tokens, but the model has {}",
                          vocabulary, target.vocabulary);
  }
  return std::make_unique<ModelDrafter>(std::move(draft_executor), options.draft_costs.draft,
                                        options.prefix_caching);
}

std::mt19937_64 random_generator() {
  std::random_device device;
  std::seed_seq seeds{device(), device(), device(), device()};
  return std::mt19937_64(seeds);
}

}  // namespace

struct Engine::State {
  /// Where a choice's updates go.
  struct Client {
    void leave_queue() {
      if (const auto entries = std::exchange(queue_entries, nullptr)) {
        entries->resize(entries->amount() - 1);
      }
    }

    std::shared_ptr<UpdateHandler> handler;
    int choice = 0;
    /// Until it starts: one entry for each waiting choice that was submitted with it.
    std::shared_ptr<Reservation> queue_entries;
    Clock::time_point submitted;
    float queue_seconds = 0;
  };

  struct Arrival {
    RequestId first_id;
    std::shared_ptr<const RequestGroup> request;
    Client client;
  };

  /// What other threads have asked for since the engine's thread last looked.
  struct Inbox {
    std::vector<Arrival> submissions;
    int choice_count = 0;  ///< Of the submissions.
    std::vector<RequestId> cancellations;
    bool closing = false;

    bool empty() const { return submissions.empty() && cancellations.empty() && !closing; }
  };

  State(std::unique_ptr<Executor> target, const EngineOptions& options,
        std::unique_ptr<Executor> draft_executor)
      : options(options),
        layout(target->layout()),
        executor(std::move(target)),
        model_drafter(make_model_drafter(layout, options, std::move(draft_executor))),
        scheduler(layout, {.prefix_caching = options.prefix_caching,
                           .reserve_tokens = options.reserve_tokens,
                           .drafters = drafters(),
                           .verify_cost = options.draft_costs.verify}) {}

  std::vector<Drafter*> drafters() {
    std::vector<Drafter*> all;
    if (options.lookup_speculation) all.push_back(&lookup_drafter);
    if (model_drafter) all.push_back(model_drafter.get());
    return all;
  }

  void run();
  void serve();
  bool read_inbox(bool idle);
  void add_clients(const Arrival& arrival);
  void submit(const Step& step);
  bool fill_masks();
  void publish();
  void deliver();
  void call(const Client& client, RequestId id, Update update);
  void shut_down(const std::optional<std::string>& error);

  const EngineOptions options;
  const Layout layout;
  const Budget queue_budget{options.max_waiting, options.tenant_count, "queue entries",
                            "--max-queued-requests"};

  // Only the engine's thread uses these.
  std::unique_ptr<Executor> executor;
  LookupDrafter lookup_drafter;
  std::unique_ptr<Drafter> model_drafter;
  Scheduler scheduler;
  MaskRunner mask_runner{options.mask_time_limit};
  std::unordered_map<RequestId, Client> clients;
  std::mt19937_64 seeds = random_generator();

  // The mutex guards these.
  mutable std::mutex mutex;
  std::condition_variable wake;
  Inbox inbox;
  uint64_t next_id = 0;
  EngineStats stats;  ///< `waiting` includes the inbox.
  std::optional<Clock::time_point> busy_since;
  std::optional<std::string> fault;

  std::thread thread;
};

void Engine::State::run() {
  std::optional<std::string> error;
  try {
    serve();
  } catch (const std::exception& exception) {
    error = exception.what();
    spdlog::error("The engine has stopped: {}", *error);
  }
  shut_down(error);
}

void Engine::State::serve() {
  for (bool idle = true; read_inbox(idle);) {
    // The device gets its next step first, and runs it while the handlers do.
    do {
      while (const Step* step = scheduler.plan()) submit(*step);
    } while (fill_masks());
    publish();
    deliver();
    idle = scheduler.steps_in_flight() == 0;
    if (!idle) scheduler.retire(executor->wait());
  }
  while (scheduler.steps_in_flight() > 0) {
    fill_masks();
    scheduler.retire(executor->wait());
  }
}

void Engine::State::submit(const Step& step) {
  for (const RequestId id : scheduler.started()) {
    Client& client = clients.at(id);
    client.leave_queue();
    client.queue_seconds = std::chrono::duration<float>(Clock::now() - client.submitted).count();
  }
  executor->submit(step);
}

/// Makes the masks that are due, while the device runs their step's forward pass. Returns whether
/// there were any.
bool Engine::State::fill_masks() {
  const std::span<const MaskJob> jobs = scheduler.take_mask_jobs();
  if (jobs.empty()) return false;
  // Masks can be slow, so the last step's tokens go out first.
  publish();
  deliver();
  mask_runner.run(jobs);
  executor->masks_ready();
  return true;
}

/// Hands the inbox to the scheduler; if idle, sleeps until there is something in it. Returns false
/// when the engine closes.
bool Engine::State::read_inbox(bool idle) {
  Inbox taken;
  {
    std::unique_lock lock(mutex);
    if (idle) {
      busy_since.reset();
      wake.wait(lock, [&] { return !inbox.empty(); });
    }
    busy_since = Clock::now();
    if (inbox.closing) return false;
    std::swap(taken, inbox);
  }
  for (const Arrival& arrival : taken.submissions) {
    add_clients(arrival);
    scheduler.add(arrival.first_id, arrival.request, seeds());
  }
  for (const RequestId id : taken.cancellations) scheduler.cancel(id);
  return true;
}

void Engine::State::add_clients(const Arrival& arrival) {
  for (int choice = 0; choice < arrival.request->get_choice_count(); ++choice) {
    const RequestId id{std::to_underlying(arrival.first_id) + choice};
    clients.emplace(id, arrival.client).first->second.choice = choice;
  }
}

void Engine::State::publish() {
  const EngineStats latest{scheduler.stats(), executor->counters()};
  const std::lock_guard lock(mutex);
  stats = latest;
  stats.waiting += inbox.choice_count;
}

void Engine::State::deliver() {
  for (auto& [id, update] : scheduler.deliveries()) {
    const auto client = clients.find(id);
    update.queue_seconds = client->second.queue_seconds;
    const bool last = update.finish.has_value();
    if (last) client->second.leave_queue();
    call(client->second, id, std::move(update));
    if (last) clients.erase(client);
  }
  scheduler.deliveries().clear();
}

/// A handler that throws loses its own request, and no other.
void Engine::State::call(const Client& client, RequestId id, Update update) {
  try {
    (*client.handler)(std::move(update));
  } catch (const std::exception& exception) {
    spdlog::error("A request is cancelled because its handler failed: {}", exception.what());
    const std::lock_guard lock(mutex);
    inbox.cancellations.push_back(id);
  }
}

/// Gives every request that is left its last update.
void Engine::State::shut_down(const std::optional<std::string>& error) {
  {
    const std::lock_guard lock(mutex);
    fault = error;
    busy_since.reset();
    stats.running = stats.waiting = stats.used_pages = 0;
    inbox.closing = true;
    for (const Arrival& arrival : std::exchange(inbox.submissions, {})) add_clients(arrival);
  }
  deliver();
  for (const auto& [id, client] : std::exchange(clients, {})) {
    call(client, id,
         {.choice = client.choice,
          .finish = error ? FinishReason::error : FinishReason::cancelled,
          .error = error.value_or("")});
  }
}

Engine::Engine(std::unique_ptr<Executor> executor, const EngineOptions& options,
               std::unique_ptr<Executor> draft_executor)
    : state_(std::make_unique<State>(std::move(executor), options, std::move(draft_executor))) {
  state_->thread = std::thread(&State::run, state_.get());
}

Engine::~Engine() {
  {
    const std::lock_guard lock(state_->mutex);
    state_->inbox.closing = true;
  }
  state_->wake.notify_one();
  state_->thread.join();
}

RequestId Engine::submit(Request request, UpdateHandler handler) {
  std::vector<Submission> submissions;
  submissions.push_back({make_group(std::move(request)), std::move(handler)});
  return submit(std::move(submissions)).front();
}

std::vector<RequestId> Engine::submit(std::vector<Submission> submissions) {
  State& state = *state_;
  if (submissions.empty()) return {};
  int64_t choice_count = 0;
  for (const Submission& submission : submissions) {
    validate(*submission.request, state.layout);
    choice_count += submission.request->get_choice_count();
  }
  const auto queue_entries = std::make_shared<Reservation>(
      state.queue_budget.reserve(submissions.front().request->tenant, choice_count));
  const auto now = Clock::now();
  std::vector<RequestId> ids;
  {
    const std::lock_guard lock(state.mutex);
    if (state.inbox.closing) fail("the engine has stopped: {}", state.fault.value_or("closed"));
    for (auto& [request, handler] : submissions) {
      const RequestId first_id{state.next_id};
      for (int i = 0; i < request->get_choice_count(); ++i)
        ids.push_back(RequestId{state.next_id++});
      state.inbox.submissions.push_back(
          {first_id,
           std::move(request),
           {.handler = std::make_shared<UpdateHandler>(std::move(handler)),
            .queue_entries = queue_entries,
            .submitted = now}});
    }
    state.inbox.choice_count += static_cast<int>(choice_count);
    state.stats.waiting += static_cast<int>(choice_count);
  }
  state.wake.notify_one();
  return ids;
}

void Engine::cancel(RequestId id) {
  {
    const std::lock_guard lock(state_->mutex);
    if (state_->inbox.closing) return;
    state_->inbox.cancellations.push_back(id);
  }
  state_->wake.notify_one();
}

const Layout& Engine::layout() const { return state_->layout; }

EngineStats Engine::stats() const {
  const std::lock_guard lock(state_->mutex);
  return state_->stats;
}

std::optional<std::string> Engine::fault() const {
  const std::lock_guard lock(state_->mutex);
  const auto timeout = state_->options.step_timeout;
  if (state_->busy_since && Clock::now() - *state_->busy_since > timeout) {
    return fmt::format("a step has run for more than {} s",
                       std::chrono::duration<double>(timeout).count());
  }
  return state_->fault;
}

}  // namespace treadle
