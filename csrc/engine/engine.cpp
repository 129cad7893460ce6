#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "operations/wire.h"
#include "process/threads.h"

namespace ringreduce {
namespace {

using namespace std::chrono_literals;

constexpr auto kNever = Clock::time_point::max();
// How often an idle rank answers the others.
constexpr auto kIdleInterval = 100ms;
// A round that waits for this rank also holds up the GPU operations of other process sets.
constexpr auto kIdleIntervalWithGpu = 10ms;
// MPI may need several calls before it shows a message that has arrived.
constexpr int kLooksWhenIdle = 16;
// Small asynchronous operations wait this long for more to fuse with. Otherwise the background
// thread would take the submitting thread's core for each one.
constexpr auto kGatherTime = 1ms;
// A caller who submits this many in that time is busy submitting, so the wait starts anew.
constexpr size_t kBurst = 256;
constexpr size_t kWorthStartingAlone = 256 << 10;
constexpr int kQuickLooks = 24;
constexpr size_t kOpenCallsShown = 8;

// A message is these flags, any stamp, any posts, the timeline's events, and the announcements.
constexpr uint64_t kLeaving = 1, kReportingStall = 2, kStamped = 4, kPosting = 8;

}  // namespace

Engine::Engine(Transport transport, EngineOptions options)
    : transport_(std::move(transport)),
      options_(std::move(options)),
      callers_patience_(Patience::of_caller(transport_.shared_memory, options_.crowded)),
      background_patience_(Patience::in_background(transport_.shared_memory, options_.crowded)),
      rounds_(make_rounds(transport_)),
      matcher_(transport_.data->rank(), size(), *this),
      executor_(transport_, options_.crowded,
                [this](Operation& operation) { finish(operation, Status::kDone); }),
      courier_(*transport_.pairs,
               [this](Operation& operation, Status status) {
                 options_.timeline->on_match(operation);
                 finish(operation, status);
               }),
      gpu_queue_(options_.sequencer, options_.set_id, size()),
      messages_(size()),
      background_(start_helper_thread([this] { run_in_background(); })) {}

Engine::~Engine() {
  stopping_ = true;
  kick();
  background_.join();
  transport_.data->forbid_reads();
  transport_.pairs->forbid_reads();
  trim_buffers(true);
}

void Engine::submit(OperationPtr operation, bool left_running) {
  options_.timeline->on_submit(*operation);
  const bool large = operation->bytes >= kWorthStartingAlone;
  ++pending_count_;
  {
    const std::lock_guard lock(inbox_mutex_);
    inbox_.push_back(std::move(operation));
    inbox_filled_.store(true, std::memory_order_relaxed);
    if (!left_running) return;
    if (inbox_due_.load() != kNever && !large) {
      if (inbox_.size() % kBurst != 0) return;
      const Clock::time_point now = Clock::now();
      if (now < inbox_due_.load()) inbox_due_ = now + kGatherTime;
      return;
    }
    inbox_due_ = Clock::now() + (large ? 0ms : kGatherTime);
  }
  kick();
}

// Wakes the background thread, in whichever way it sleeps.
void Engine::kick() {
  {
    const std::lock_guard lock(inbox_mutex_);
    kick_pending_ = true;
  }
  kicked_.notify_one();
  transport_.doorbell->ring();
}

bool Engine::wait(const Operation& operation, Clock::duration limit) {
  ++waiter_count_;
  // A small operation is often done before the clock, which is slow to read, would be needed.
  for (int looks = 0; looks < (options_.crowded ? 1 : kQuickLooks) && operation.pending();
       ++looks) {
    try_advance(true);
  }
  if (operation.pending()) {
    drive_until([&] { return !operation.pending(); }, Clock::now() + limit, false);
  }
  const bool finished = !operation.pending();
  if (--waiter_count_ == 0 && pending_count_ > (finished ? 0 : 1)) kick();
  return finished;
}

void Engine::post(std::string text) {
  posts_.send(std::move(text));
  poll();
  transport_.doorbell->ring();  // A thread in listen() may have to finish the round.
}

std::vector<Post> Engine::listen(Clock::duration limit) {
  ++waiter_count_;
  // Wait as the background thread does, so as not to take a core from the program.
  drive_until([this] { return posts_.has_received() || ended_; }, Clock::now() + limit, true);
  if (--waiter_count_ == 0 && pending_count_ > 0) kick();
  return posts_.take_round();
}

template <class Condition>
void Engine::drive_until(Condition finished, Clock::time_point deadline, bool in_background) {
  Backoff backoff(*transport_.doorbell, in_background ? background_patience_ : callers_patience_);
  for (Clock::time_point now; !finished();) {
    const bool moved = try_advance(!in_background || now >= inbox_due_.load());
    if (finished()) return;
    now = Clock::now();
    if (now >= deadline) return;
    if (moved) {
      backoff.reset();
    } else {
      backoff.pause(now, in_background ? inbox_due_.load() : deadline);
    }
  }
}

void Engine::run_in_background() {
  const auto not_needed = [this] { return stopping_ || waiter_count_ > 0 || pending_count_ == 0; };
  while (!stopping_) {
    drive_until(not_needed, kNever, true);
    {
      std::unique_lock lock(inbox_mutex_);
      const auto interval = gpu_queue_.in_use() ? kIdleIntervalWithGpu : kIdleInterval;
      const bool kicked = kicked_.wait_for(lock, interval, [this] { return kick_pending_; });
      kick_pending_ = false;
      if (kicked) continue;
    }
    trim_buffers(false);
    if (options_.carries_timeline && options_.timeline->has_events()) probe(false);
    for (int looks = 0; looks < kLooksWhenIdle && waiter_count_ == 0 && !stopping_;) {
      looks = try_advance(true) ? 0 : looks + 1;
    }
  }
}

bool Engine::try_advance(bool take_inbox) {
  const std::unique_lock lock(driver_mutex_, std::try_to_lock);
  if (!lock) return false;
  try {
    return advance(take_inbox);
  } catch (const std::bad_alloc&) {
    fail_all("out of memory");
  } catch (const std::exception& error) {
    fail_all(error.what());
  }
  return true;
}

bool Engine::advance(bool take_inbox) {
  if (!failure_.empty() || !lost_ranks_.empty()) {
    settle_after_end();
    const bool delivered = failure_.empty() && !has_left_ && advance_courier();
    return executor_.advance() || delivered;
  }
  if (take_inbox) empty_inbox();
  bool moved = advance_courier();
  if (rounds_->done() && (has_news() || rounds_->requested())) {
    start_round();
    moved = true;
  }
  if (!rounds_->done()) {
    moved |= rounds_->advance();
    if (rounds_->done()) finish_round();
  }
  return executor_.advance() || moved;
}

// An idle courier still takes offers now and then, since each holds one of its sender's packets.
bool Engine::advance_courier() {
  return (!courier_.idle() || ++looks_ % kLooksWhenIdle == 0) && courier_.advance();
}

void Engine::empty_inbox() {
  if (!inbox_filled_.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(inbox_mutex_);
  inbox_filled_.store(false, std::memory_order_relaxed);
  inbox_due_.store(kNever, std::memory_order_relaxed);
  for (OperationPtr& operation : inbox_) {
    if (is_for_two(operation->kind)) {
      courier_.add(std::move(operation));
    } else {
      (operation->kind == Kind::kLeave ? leaving_ : unannounced_).push_back(std::move(operation));
    }
  }
  inbox_.clear();
}

bool Engine::has_news() const {
  return (!unannounced_.empty() && !matcher_.joining()) || !leaving_.empty() || probe_wanted_ ||
         posts_.has_unsent();
}

void Engine::start_round() {
  empty_inbox();
  Timeline& timeline = *options_.timeline;
  if (!unannounced_.empty()) timeline.on_round();
  message_.clear();
  const bool stamped = gpu_queue_.needs_stamp(unannounced_, matcher_.joining());
  const bool posting = posts_.has_unsent();
  put_number(message_, !leaving_.empty() * kLeaving | reporting_stall_ * kReportingStall |
                           stamped * kStamped | posting * kPosting);
  if (stamped) gpu_queue_.write_stamp(message_);
  if (posting) posts_.write(message_);
  const bool has_events = options_.carries_timeline && timeline.has_events();
  put_text(message_, has_events ? timeline.take_events() : std::string());

  // Only a lone operation gets a payload, since several are quicker when fused on the ring.
  const bool alone = unannounced_.size() == 1 && !matcher_.joining();
  const Operation* payload =
      alone && executor_.wants_payload(*unannounced_[0]) ? unannounced_[0].get() : nullptr;
  auto next = unannounced_.begin();
  for (; next != unannounced_.end() && !matcher_.joining(); ++next) {
    matcher_.announce(*next, payload != nullptr, message_);
  }
  unannounced_.erase(unannounced_.begin(), next);
  rounds_->start(message_, payload);
  probe_wanted_ = reporting_stall_ = false;
  round_is_new_ = true;
}

void Engine::finish_round() {
  for (int rank = 0; rank < size(); ++rank) {
    Reader message(rounds_->message(rank));
    const uint64_t flags = message.number();
    if (flags & kLeaving) lost_ranks_.push_back(rank);
    if (flags & kReportingStall) ++stall_reports_;
    if (flags & kStamped) gpu_queue_.read_stamp(rank, message);
    if (flags & kPosting) posts_.read(rank, message);
    if (const auto events = message.text(); !events.empty()) options_.timeline->write(events);
    messages_[rank] = message.rest();
  }
  matcher_.add_round(messages_);
  executor_.end_round();
  gpu_queue_.end_round(!lost_ranks_.empty());
  posts_.end_round();
}

void Engine::on_match(const OperationPtr& own, const std::vector<Announcement>& calls) {
  ++matches_;
  const auto joined = [](const Announcement& call) { return is_join(call.key); };
  const std::string_view signature =
      std::find_if_not(calls.begin(), calls.end(), joined)->signature;
  const auto agrees = [&](const Announcement& call) {
    return joined(call) ? Signature(signature).request.joinable : call.signature == signature;
  };
  if (!std::all_of(calls.begin(), calls.end(), agrees)) {
    if (!own) return;
    for (const Announcement& call : calls) own->signatures_by_rank.emplace_back(call.signature);
    return finish(*own, Status::kMismatch);
  }
  if (!own) {
    const OperationPtr stand_in = Operation::stand_in(Signature(signature));
    ++pending_count_;
    return execute(stand_in, calls);
  }
  if (own->refused) return finish(*own, Status::kDone);
  if (own->splits.size() > calls.size()) own->bad_split = find_bad_split(calls);
  if (!own->bad_split.empty()) return finish(*own, Status::kMismatch);
  options_.timeline->on_match(*own);
  execute(own, calls);
}

void Engine::execute(const OperationPtr& operation, const std::vector<Announcement>& calls) {
  if (!operation->on_gpu) return executor_.add(operation, calls);
  count_result_rows(*operation, calls, transport_.data->rank());
  gpu_queue_.add(operation);
  finish(*operation, Status::kDone);
}

void Engine::finish(Operation& operation, Status status) {
  if (!operation.pending()) return;
  if (status == Status::kRankLost) operation.lost_ranks = lost_ranks_;
  if (status == Status::kFailed) operation.failure = failure_;
  if (operation.gpu_number == 0) {  // A matched GPU operation has its transfer still to come.
    options_.timeline->on_finish(operation);
    if (operation.on_gpu) gpu_queue_.drop(operation);
  }
  --pending_count_;
  operation.finish(status);
  transport_.doorbell->ring();  // Another thread may be waiting for it.
}

// The round in which a rank leaves is the last. What has matched still runs.
void Engine::settle_after_end() {
  const bool failed = !failure_.empty();
  ended_ = true;
  probe_wanted_ = false;
  if (options_.carries_timeline && options_.timeline->has_events()) {
    options_.timeline->take_events();  // On rank 0 this writes them. Other ranks lose theirs.
  }
  empty_inbox();
  for (const auto& unmatched : {matcher_.take_unmatched(), std::exchange(unannounced_, {})}) {
    for (const OperationPtr& operation : unmatched) {
      finish(*operation, failed ? Status::kFailed : Status::kRankLost);
    }
  }
  has_left_ |= !leaving_.empty();
  if (failed || has_left_) {
    for (const OperationPtr& operation : courier_.take_unfinished()) {
      finish(*operation, failed ? Status::kFailed : Status::kRankLost);
    }
  }
  if (!executor_.idle() || (has_left_ && !failed && !courier_.flush())) return;
  for (const OperationPtr& leave : leaving_) {
    finish(*leave, failed ? Status::kFailed : Status::kDone);
  }
  leaving_.clear();
}

void Engine::fail_all(const std::string& reason) {
  if (failure_.empty()) failure_ = reason;
  transport_.data->forbid_reads();
  gpu_queue_.abandon();
  for (const OperationPtr& operation : executor_.take_unfinished()) {
    finish(*operation, Status::kFailed);
  }
  settle_after_end();
}

bool Engine::detach(Operation& operation) {
  const std::lock_guard lock(driver_mutex_);
  if (executor_.holds(operation)) return false;
  if (operation.pending() && courier_.is_moving(operation)) return false;
  if (operation.pending()) operation.detach();
  return true;
}

OperationPtr Engine::latest_on_gpu() {
  if (!gpu_queue_.in_use()) return nullptr;
  const std::lock_guard lock(driver_mutex_);
  return gpu_queue_.latest();
}

std::vector<int> Engine::gpu_failures() {
  if (!gpu_queue_.any_failed()) return {};
  const std::lock_guard lock(driver_mutex_);
  return gpu_queue_.failed_ranks();
}

void Engine::abandon(const std::string& reason) {
  const std::lock_guard lock(driver_mutex_);
  fail_all(reason);
}

void Engine::probe(bool reporting) {
  const std::lock_guard lock(driver_mutex_);
  probe_wanted_ = true;
  reporting_stall_ |= reporting;
}

uint64_t Engine::progress(const Operation& operation) {
  const std::lock_guard lock(driver_mutex_);
  if (round_is_new_) round_noticed_ = Clock::now();
  round_is_new_ = false;
  // A join lasts for as long as the others work, and a leave until the transfers are over.
  if (operation.kind == Kind::kJoin) return matches_ + executor_.steps();
  if (courier_.is_moving(operation)) return 1 + courier_.steps();
  const bool transferring = operation.kind == Kind::kLeave || executor_.holds(operation);
  return transferring ? 1 + executor_.steps() : 0;
}

Holdup Engine::holdup(const Operation& operation) {
  const std::lock_guard lock(driver_mutex_);
  Holdup holdup;
  if (operation.gpu_number > 0) {
    holdup.lagging_ranks = gpu_queue_.lagging_ranks(operation);
  } else if (is_for_two(operation.kind)) {
    for (int rank = 0; rank < size() && !courier_.is_moving(operation); ++rank) {
      const bool is_own = rank == transport_.data->rank();
      if (!is_own && operation.accepts(rank, size())) holdup.missing_ranks.push_back(rank);
    }
  } else if (!executor_.holds(operation)) {
    holdup.missing_ranks = matcher_.missing_ranks(operation);
  }
  std::vector<int> shown = holdup.missing_ranks;
  shown.resize(std::min(shown.size(), kOpenCallsShown));
  holdup.open_calls = matcher_.open_calls(shown);
  holdup.silent_rank = rounds_->awaited_peer();
  holdup.silent_rank_relays = rounds_->awaited_peer_relays();
  if (!round_is_new_) {
    holdup.silent_seconds = std::chrono::duration<double>(Clock::now() - round_noticed_).count();
  }
  holdup.stall_reports = stall_reports_;
  holdup.ranks_that_left = lost_ranks_;
  return holdup;
}

}  // namespace ringreduce
