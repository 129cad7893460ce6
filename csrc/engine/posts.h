// A *post* is a short message that travels in an engine's rounds. Unlike an operation, it needs no
// matching call on the other ranks. All ranks get all posts in the same order.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "operations/wire.h"

namespace ringreduce {

using Post = std::pair<int, std::string>;  // The int is the sender's rank.

class Posts {
 public:
  // Any thread may call these.
  void send(std::string text);
  bool has_received() const { return has_received_; }
  // Returns the posts of the earliest round not yet taken, ordered by sender. There may be none.
  std::vector<Post> take_round();

  // Only the thread that drives the engine may call these.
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
