#include "process/backoff.h"

#include <sched.h>

#include <algorithm>

namespace ringreduce {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kFirstSleep = 20us;

void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Patience Patience::of_caller(bool peers_ring_doorbell, bool crowded) {
  // Waking a sleeper takes tens of microseconds, so short waits stay awake.
  return {crowded ? 0us : 20us, 1ms, peers_ring_doorbell ? 20ms : 1ms};
}

Patience Patience::in_background(bool peers_ring_doorbell, bool crowded) {
  // Yielding to a busy thread loses a whole time slice, while a thread that wakes runs at once.
  Patience patience = of_caller(peers_ring_doorbell, crowded);
  patience.yield = 0us;
  return patience;
}

void Backoff::reset() {
  if (listening_) doorbell_.stop_listening();
  idle_ = listening_ = false;
}

void Backoff::pause(Clock::time_point now, Clock::time_point deadline) {
  if (!idle_) idle_since_ = now;
  idle_ = true;
  if (now - idle_since_ < patience_.spin) return relax_cpu();
  if (now - idle_since_ < patience_.yield) return static_cast<void>(sched_yield());
  if (listening_) {
    doorbell_.sleep(rings_seen_, std::clamp(deadline - now, kFirstSleep, sleep_));
    sleep_ = std::min(sleep_ * 2, patience_.longest_sleep);
  } else {
    doorbell_.start_listening();
    listening_ = true;
    sleep_ = kFirstSleep;
  }
  rings_seen_ = doorbell_.rings();
}

}  // namespace ringreduce
