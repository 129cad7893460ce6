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
  if (!can_release()) return;
  lock.unlock();
  changed_.notify_one();
}

void Sequencer::withdraw(int set_id) { close(0, {set_id, {}, false}); }

bool Sequencer::can_release() const {
  return !closed_.empty() && std::all_of(proposals_.begin(), proposals_.end(), [this](auto& open) {
    return closed_.begin()->first < Place(open.second, open.first);
  });
}

std::optional<GpuRound> Sequencer::take(Clock::duration limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [this] { return woken_ || can_release(); });
  woken_ = false;
  if (!can_release()) return std::nullopt;
  return std::move(closed_.extract(closed_.begin()).mapped());
}

void Sequencer::wake() {
  {
    const std::lock_guard lock(mutex_);
    woken_ = true;
  }
  changed_.notify_one();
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
