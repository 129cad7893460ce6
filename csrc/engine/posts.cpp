#include "engine/posts.h"

namespace ringreduce {

void Posts::send(std::string text) {
  const std::lock_guard lock(mutex_);
  unsent_.push_back(std::move(text));
  has_unsent_ = true;
}

std::vector<Post> Posts::take_round() {
  const std::lock_guard lock(mutex_);
  if (received_.empty()) return {};
  std::vector<Post> round = std::move(received_.front());
  received_.pop_front();
  has_received_ = !received_.empty();
  return round;
}

void Posts::write(std::string& message) {
  const std::lock_guard lock(mutex_);
  put_number(message, unsent_.size());
  for (const std::string& text : unsent_) put_text(message, text);
  unsent_.clear();
  has_unsent_ = false;
}

void Posts::read(int rank, Reader& message) {
  for (uint64_t left = message.number(); left > 0; --left) {
    arriving_.emplace_back(rank, message.text());
  }
}

void Posts::end_round() {
  if (arriving_.empty()) return;
  const std::lock_guard lock(mutex_);
  received_.push_back(std::exchange(arriving_, {}));
  has_received_ = true;
}

}  // namespace ringreduce
