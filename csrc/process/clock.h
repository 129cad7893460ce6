// The clock of all waits and deadlines.
#pragma once

#include <chrono>

namespace ringreduce {

using Clock = std::chrono::steady_clock;

inline Clock::duration duration_of(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

}  // namespace ringreduce
