// Lets a waiting thread sleep until another thread or process has something for it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace ringreduce {

// All zeros is a valid state, so one can lie in fresh shared memory.
//
// ring() has no fence, which keeps it free while nobody listens. It can therefore miss a listener
// who arrives in the same instant, so a listener's first sleep must be short.
class alignas(128) Doorbell {
 public:
  void ring() {
    if (listeners_.load(std::memory_order_relaxed) != 0) wake_listeners();
  }

  void start_listening() { listeners_.fetch_add(1); }
  void stop_listening() { listeners_.fetch_sub(1); }

  // Read this, look for work, then call sleep(), which returns at once if the bell has rung since.
  uint32_t rings() const { return rings_.load(); }
  void sleep(uint32_t rings_seen, std::chrono::nanoseconds limit);

 private:
  void wake_listeners();

  std::atomic<uint32_t> rings_{0};
  std::atomic<uint32_t> listeners_{0};
};

}  // namespace ringreduce
