// A deadline for calls that cannot be interrupted, such as MPI_Init.
#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

namespace ringreduce {

struct Alarm {
  double seconds;  // 0 is never
  std::string text;
};

// Unless cancelled in time, prints the warning; later prints the failure and ends the process.
class Watchdog {
 public:
  Watchdog(Alarm warning, Alarm failure);
  ~Watchdog() { cancel(); }
  void cancel();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool cancelled_ = false;
  std::thread thread_;
};

}  // namespace ringreduce
