// A deadline for calls that cannot be interrupted, such as MPI_Init.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

namespace ringreduce {

struct Alarm {
  double seconds;  // 0 means never.
  std::string text;
};

// Prints the text, and kills this process.
void end_process(const std::string& text);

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

// Ends the process if a call between enter() and leave() lasts longer than `seconds`. Unlike a
// Watchdog, it starts no thread for each call.
class CallGuard {
 public:
  // The message is `before`, what the call was for, and `after`. 0 seconds is never.
  CallGuard(double seconds, std::string before, std::string after);
  ~CallGuard() { state_->stopping = true; }

  void enter(std::string_view purpose);
  void leave();

 private:
  // The watching thread shares this. It is detached, since a forked child could not join it.
  struct State {
    std::atomic<bool> stopping{false};
    std::mutex mutex;
    std::optional<std::chrono::steady_clock::time_point> entered;
    std::string purpose;
  };

  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace ringreduce
