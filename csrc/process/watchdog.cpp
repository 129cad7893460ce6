#include "process/watchdog.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "process/threads.h"

namespace ringreduce {

void end_process(const std::string& text) {
  std::fprintf(stderr, "%s\n", text.c_str());
  usleep(100'000);          // This lets the launcher read the message.
  kill(getpid(), SIGKILL);  // MPICH's launcher may overlook a process that merely exits.
  _exit(128 + SIGKILL);     // The first process of a container cannot kill itself.
}

Watchdog::Watchdog(Alarm warning, Alarm failure) {
  thread_ = start_helper_thread([this, warning, failure] {
    const auto start = std::chrono::steady_clock::now();
    std::unique_lock lock(mutex_);
    const auto goes_off = [&](const Alarm& alarm) {
      // A billion seconds is for ever, and still fits the clock.
      const std::chrono::duration<double> delay(std::min(alarm.seconds, 1e9));
      if (alarm.seconds == 0) return false;
      return !changed_.wait_until(lock, start + delay, [this] { return cancelled_; });
    };
    if ((failure.seconds == 0 || warning.seconds < failure.seconds) && goes_off(warning)) {
      std::fprintf(stderr, "%s\n", warning.text.c_str());
    }
    if (goes_off(failure)) end_process(failure.text);
  });
}

void Watchdog::cancel() {
  {
    const std::lock_guard lock(mutex_);
    cancelled_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

CallGuard::CallGuard(double seconds, std::string before, std::string after) {
  if (seconds == 0) return;
  start_helper_thread([state = state_, seconds, before, after] {
    for (; !state->stopping; sleep(1)) {
      const std::lock_guard lock(state->mutex);
      if (!state->entered) continue;
      const std::chrono::duration<double> spent =
          std::chrono::steady_clock::now() - *state->entered;
      if (spent.count() >= seconds) end_process(before + state->purpose + after);
    }
  }).detach();
}

void CallGuard::enter(std::string_view purpose) {
  const std::lock_guard lock(state_->mutex);
  state_->entered = std::chrono::steady_clock::now();
  state_->purpose = purpose;
}

void CallGuard::leave() {
  const std::lock_guard lock(state_->mutex);
  state_->entered.reset();
}

}  // namespace ringreduce
