#include "gpu/sequencer.h"

#include <algorithm>
#include <utility>

namespace ringreduce {

uint64_t Sequencer::open(int set_id) {
  const std::lock_guard lock(mutex_);
  return proposals_[set_id] = ++clock_;
}

void Sequencer::close(uint64_t stamp, GpuRound round) {
  std::unique_lock lock(mutex_);
  clock_ = std::max(clock_, stamp);
  proposals_.erase(round.set_id);
  if (!round.operations.empty() || round.is_last) {
    const Place place(stamp, round.set_id);
    closed_.emplace(place, std::move(round));
  }
  notify_taker(lock);
}

void Sequencer::notify_taker(std::unique_lock<std::mutex>& lock) {
  if (!can_take()) return;
  lock.unlock();
  changed_.notify_one();
}

void Sequencer::withdraw(int set_id) { close(0, {set_id, {}, false}); }

bool Sequencer::can_release() const {
  if (turn_ != Turn::kNobody || closed_.empty()) return false;
  return std::all_of(proposals_.begin(), proposals_.end(), [this](auto& open) {
    return closed_.begin()->first < Place(open.second, open.first);
  });
}

bool Sequencer::is_next_claimed() const {
  const GpuRound& next = closed_.begin()->second;
  return claimed_ != 0 && !next.is_last && next.operations.size() == 1 &&
         next.operations[0]->gpu_token == claimed_;
}

std::optional<GpuRound> Sequencer::take(Clock::duration limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [this] { return woken_ || can_take(); });
  woken_ = false;
  if (!can_take()) return std::nullopt;
  turn_ = Turn::kThread;
  return std::move(closed_.extract(closed_.begin()).mapped());
}

void Sequencer::end_turn() {
  std::unique_lock lock(mutex_);
  turn_ = Turn::kNobody;
  notify_taker(lock);
}

void Sequencer::wake() {
  {
    const std::lock_guard lock(mutex_);
    woken_ = true;
    claimed_ = 0;
  }
  changed_.notify_one();
}

void Sequencer::claim(uint64_t token) {
  std::unique_lock lock(mutex_);
  claimed_ = token;
  notify_taker(lock);
}

bool Sequencer::can_begin(uint64_t token) const {
  return !halted_ && claimed_ == token && can_release() && is_next_claimed();
}

bool Sequencer::is_turn_of(uint64_t token) {
  const std::lock_guard lock(mutex_);
  return can_begin(token);
}

bool Sequencer::try_begin_turn(uint64_t token) {
  const std::lock_guard lock(mutex_);
  if (!can_begin(token)) return false;
  closed_.erase(closed_.begin());
  turn_ = Turn::kCaller;
  return true;
}

bool Sequencer::halt() {
  const std::lock_guard lock(mutex_);
  halted_ = true;
  return turn_ == Turn::kCaller;
}

bool Sequencer::has_rounds() {
  const std::lock_guard lock(mutex_);
  return !closed_.empty();
}

void Sequencer::drop(uint64_t token) {
  const std::lock_guard lock(mutex_);
  dropped_.push_back(token);
}

std::vector<uint64_t> Sequencer::take_dropped() {
  const std::lock_guard lock(mutex_);
  return std::exchange(dropped_, {});
}

}  // namespace ringreduce
