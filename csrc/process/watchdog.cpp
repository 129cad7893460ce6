#include "process/watchdog.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "process/threads.h"

namespace ringreduce {

Watchdog::Watchdog(Alarm warning, Alarm failure) {
  thread_ = start_helper_thread([this, warning, failure] {
    const auto start = std::chrono::steady_clock::now();
    std::unique_lock lock(mutex_);
    const auto goes_off = [&](const Alarm& alarm) {
      // A billion seconds is for ever, and still fits the clock.
      const std::chrono::duration<double> delay(std::min(alarm.seconds, 1e9));
      if (alarm.seconds == 0) return false;
      if (changed_.wait_until(lock, start + delay, [this] { return cancelled_; })) return false;
      std::fprintf(stderr, "%s\n", alarm.text.c_str());
      return true;
    };
    if (failure.seconds == 0 || warning.seconds < failure.seconds) goes_off(warning);
    if (!goes_off(failure)) return;
    usleep(100'000);          // for the launcher to read the message
    kill(getpid(), SIGKILL);  // MPICH's may overlook a process that merely exits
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

}  // namespace ringreduce
