#include "engine/engine.h"

#include "engine/wire.h"
#include "process/threads.h"

namespace ringreduce {
namespace {

using namespace std::chrono_literals;

// How often an idle rank answers the others.
constexpr auto kIdleInterval = 100ms;
// MPI may need several calls before it shows a message that has arrived.
constexpr int kLooksWhenIdle = 16;

}  // namespace

Engine::Engine(Transport transport, bool crowded)
    : transport_(std::move(transport)),
      patience_(Patience::choose(transport_.shared_memory, crowded)),
      exchange_(*transport_.control),
      matcher_(transport_.control->rank(), size(),
               [this](const auto& operation, const auto& calls) { on_match(operation, calls); }),
      executor_(*transport_.data, transport_.shared_memory, crowded,
                [this](Operation& operation) { finish(operation, Status::kDone); }),
      messages_(size()),
      background_(start_helper_thread([this] { run_in_background(); })) {}

Engine::~Engine() {
  stopping_ = true;
  kick();
  transport_.doorbell->ring();
  background_.join();
}

void Engine::submit(OperationPtr operation) {
  ++pending_count_;
  {
    const std::lock_guard lock(inbox_mutex_);
    if (operation->key.empty()) operation->key = unnamed_key(unnamed_count_++);
    inbox_.push_back(std::move(operation));
    inbox_filled_.store(true, std::memory_order_relaxed);
  }
  transport_.doorbell->ring();
}

void Engine::kick() {
  {
    const std::lock_guard lock(inbox_mutex_);
    kick_pending_ = true;
  }
  kicked_.notify_one();
}

bool Engine::wait(const Operation& operation, Clock::duration limit) {
  ++waiter_count_;
  drive_until([&] { return !operation.pending(); }, Clock::now() + limit);
  const bool finished = !operation.pending();
  if (--waiter_count_ == 0 && pending_count_ > (finished ? 0 : 1)) kick();
  return finished;
}

template <class Condition>
void Engine::drive_until(Condition finished, Clock::time_point deadline) {
  Backoff backoff(*transport_.doorbell, patience_);
  while (!finished()) {
    const bool moved = try_advance();
    if (finished()) return;
    const Clock::time_point now = Clock::now();
    if (now >= deadline) return;
    if (moved) {
      backoff.reset();
    } else {
      backoff.pause(now, deadline);
    }
  }
}

void Engine::run_in_background() {
  const auto not_needed = [this] { return stopping_ || waiter_count_ > 0 || pending_count_ == 0; };
  while (!stopping_) {
    drive_until(not_needed, Clock::time_point::max());
    {
      std::unique_lock lock(inbox_mutex_);
      const bool kicked = kicked_.wait_for(lock, kIdleInterval, [this] { return kick_pending_; });
      kick_pending_ = false;
      if (kicked) continue;
    }
    for (int looks = 0; looks < kLooksWhenIdle && waiter_count_ == 0 && !stopping_;) {
      looks = try_advance() ? 0 : looks + 1;
    }
  }
}

bool Engine::try_advance() {
  const std::unique_lock lock(driver_mutex_, std::try_to_lock);
  if (!lock) return false;
  try {
    return advance();
  } catch (const std::bad_alloc&) {
    fail_all("out of memory");
  } catch (const std::exception& error) {
    fail_all(error.what());
  }
  return true;
}

bool Engine::advance() {
  bool moved = false;
  if (!failure_.empty() || !lost_ranks_.empty()) {
    settle_after_end();
    return executor_.advance();
  }
  if (exchange_.done() && (take_submissions() || probe_wanted_ || exchange_.requested())) {
    start_round();
    moved = true;
  }
  if (!exchange_.done()) {
    moved |= exchange_.advance();
    if (exchange_.done()) finish_round();
  }
  return executor_.advance() || moved;
}

bool Engine::take_submissions() {
  if (!inbox_filled_.load(std::memory_order_relaxed)) return false;
  const std::lock_guard lock(inbox_mutex_);
  inbox_filled_.store(false, std::memory_order_relaxed);
  for (OperationPtr& operation : inbox_) {
    (operation->kind == Kind::kLeave ? leaving_ : announced_).push_back(std::move(operation));
  }
  inbox_.clear();
  return true;
}

// A message is one byte, set if the rank is leaving, and then its announcements.
void Engine::start_round() {
  message_.assign(1, !leaving_.empty());
  // Several operations are better fused on the ring.
  const bool alone = announced_.size() == 1;
  for (const OperationPtr& operation : announced_) {
    announce(*operation, alone && executor_.wants_payload(*operation), message_);
  }
  exchange_.start(message_);
  probe_wanted_ = false;
  round_is_new_ = true;
}

void Engine::finish_round() {
  for (int rank = 0; rank < size(); ++rank) {
    const std::string_view message = exchange_.message(rank);
    if (message.at(0)) lost_ranks_.push_back(rank);
    messages_[rank] = message.substr(1);
  }
  matcher_.add_round(messages_, announced_);
  announced_.clear();
  executor_.end_round();
}

void Engine::on_match(const OperationPtr& operation, const std::vector<Call>& calls) {
  const auto agrees = [&](const Call& call) { return call.signature == operation->signature; };
  if (std::all_of(calls.begin(), calls.end(), agrees)) {
    return executor_.add(operation, calls);
  }
  for (const Call& call : calls) operation->signatures_by_rank.emplace_back(call.signature);
  finish(*operation, Status::kMismatch);
}

void Engine::finish(Operation& operation, Status status) {
  if (!operation.pending()) return;
  if (status == Status::kRankLost) operation.lost_ranks = lost_ranks_;
  if (status == Status::kFailed) operation.failure = failure_;
  --pending_count_;
  operation.finish(status);
  transport_.doorbell->ring();  // its waiter may be another thread
}

// The round in which a rank leaves is the last. What has matched still runs.
void Engine::settle_after_end() {
  const bool failed = !failure_.empty();
  take_submissions();
  for (const auto& unmatched : {matcher_.take_unmatched(), std::move(announced_)}) {
    for (const OperationPtr& operation : unmatched) {
      finish(*operation, failed ? Status::kFailed : Status::kRankLost);
    }
  }
  announced_.clear();
  if (!executor_.idle()) return;
  for (const OperationPtr& leave : leaving_) {
    finish(*leave, failed ? Status::kFailed : Status::kDone);
  }
  leaving_.clear();
}

void Engine::fail_all(const std::string& reason) {
  if (failure_.empty()) failure_ = reason;
  for (const OperationPtr& operation : executor_.take_unfinished()) {
    finish(*operation, Status::kFailed);
  }
  settle_after_end();
}

void Engine::abandon(const std::string& reason) {
  const std::lock_guard lock(driver_mutex_);
  fail_all(reason);
}

void Engine::probe() {
  const std::lock_guard lock(driver_mutex_);
  probe_wanted_ = exchange_.done();
}

Holdup Engine::holdup(const Operation& operation) {
  const std::lock_guard lock(driver_mutex_);
  Holdup holdup;
  holdup.matched = executor_.holds(operation);
  holdup.transfer_steps = executor_.steps();
  if (!holdup.matched) holdup.missing_ranks = matcher_.missing_ranks(operation);
  holdup.silent_rank = exchange_.awaited_peer();
  if (round_is_new_) round_noticed_ = Clock::now();
  round_is_new_ = false;
  holdup.silent_seconds = std::chrono::duration<double>(Clock::now() - round_noticed_).count();
  return holdup;
}

}  // namespace ringreduce
