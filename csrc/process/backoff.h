// How a thread waits for other ranks: it spins, then yields its core, then sleeps.
#pragma once

#include "links/doorbell.h"
#include "process/clock.h"

namespace ringreduce {

struct Patience {
  Clock::duration spin;
  Clock::duration yield;
  Clock::duration longest_sleep;

  // A `crowded` host has more ranks than cores, so spinning would keep a peer from running.
  static Patience of_caller(bool peers_ring_doorbell, bool crowded);
  static Patience in_background(bool peers_ring_doorbell, bool crowded);
};

class Backoff {
 public:
  Backoff(Doorbell& doorbell, const Patience& patience)
      : doorbell_(doorbell), patience_(patience) {}
  ~Backoff() { reset(); }
  Backoff(const Backoff&) = delete;
  Backoff& operator=(const Backoff&) = delete;

  // Call one or the other after each look for work: reset() if there was some, pause() if not.
  void reset();
  void pause(Clock::time_point now, Clock::time_point deadline);

 private:
  Doorbell& doorbell_;
  const Patience& patience_;
  bool idle_ = false;
  bool listening_ = false;
  Clock::time_point idle_since_;
  Clock::duration sleep_{};
  uint32_t rings_seen_ = 0;
};

}  // namespace ringreduce
