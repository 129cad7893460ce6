// Records what this rank's operations do, as Chrome trace events.
//
// The job's engine carries each rank's events to rank 0 in its rounds, so hosts need no common
// file system. Rank 0 keeps the file valid JSON after every write, so it survives a crash.
#pragma once

#include <mutex>
#include <set>

#include "operations/operation.h"
#include "process/clock.h"

namespace ringreduce {

// Every method may be called from any thread.
class Timeline {
 public:
  // Rank 0 calls this before any rank starts. It empties the file, but the caller still owns `fd`.
  void open(int fd);
  // `origin` is time zero, on this host's monotonic clock.
  void start(int rank, std::string_view label, Clock::time_point origin, bool mark_rounds);
  void stop() { recording_ = false; }
  // Ends writing. Returns the errno of the first write that failed, or 0.
  int close();

  bool recording() const { return recording_.load(std::memory_order_relaxed); }
  void on_submit(Operation& operation);
  void on_match(const Operation& operation);
  void on_finish(const Operation& operation);
  void on_round();

  bool has_events() const { return has_events_.load(std::memory_order_relaxed); }
  // Returns the events to send. Rank 0 writes its own at once, and returns none.
  std::string take_events();
  void write(std::string_view events);

 private:
  void add_event(char phase, int lane, std::string_view fields);
  void begin(const Operation& operation, std::string_view phase, std::string_view category);
  bool is_shown(const Operation& operation) const;
  void write_locked(std::string_view events);

  std::atomic<bool> recording_{false};
  std::atomic<bool> has_events_{false};
  std::mutex mutex_;
  std::string events_;  // Each starts with a comma.
  int rank_ = 0;
  Clock::time_point origin_;
  bool mark_rounds_ = false;
  // Operations that overlap are drawn on different lanes.
  std::vector<const Operation*> lanes_;
  std::set<int> free_lanes_;
  int fd_ = -1;
  size_t file_end_ = 0;  // The closing bracket starts here.
  int error_ = 0;
};

}  // namespace ringreduce
