// Short messages that ride on an engine's rounds. Unlike an operation, a post needs no like call
// on the other ranks, and all of them still get all posts in the same order.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "operations/wire.h"

namespace ringreduce {

using Post = std::pair<int, std::string>;  // its sender, and its text

class Posts {
 public:
  // For any thread.
  void send(std::string text);
  bool has_received() const { return has_received_; }
  // Those of the earliest round that has not been taken, by sender; or none.
  std::vector<Post> take_round();

  // For the thread that drives.
  bool has_unsent() const { return has_unsent_.load(std::memory_order_relaxed); }
  void write(std::string& message);
  void read(int rank, Reader& message);
  void end_round();

 private:
  std::vector<Post> arriving_;

  std::mutex mutex_;
  std::vector<std::string> unsent_;
  std::deque<std::vector<Post>> received_;
  std::atomic<bool> has_unsent_{false}, has_received_{false};
};

}  // namespace ringreduce
