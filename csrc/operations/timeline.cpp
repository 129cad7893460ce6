#include "operations/timeline.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

namespace ringreduce {
namespace {

constexpr std::string_view kClosing = "\n]\n";
constexpr const char* kKindNames[kKindCount] = {
    "allreduce", "broadcast", "allgather", "reducescatter", "alltoall",
    "barrier",   "join",      "shutdown",  "send",          "recv"};

std::string json_string(std::string_view utf8) {
  std::string quoted = "\"";
  for (const char character : utf8) {
    if (character == '"' || character == '\\' || static_cast<unsigned char>(character) < 0x20) {
      char escape[8];
      std::snprintf(escape, sizeof escape, "\\u%04x", character);
      quoted += escape;
    } else {
      quoted += character;
    }
  }
  return quoted + '"';
}

bool write_at(int fd, std::string_view text, size_t offset) {
  while (!text.empty()) {
    const ssize_t written = pwrite(fd, text.data(), text.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return false;
    text.remove_prefix(written);
    offset += written;
  }
  return true;
}

}  // namespace

void Timeline::open(int fd) {
  const std::lock_guard lock(mutex_);
  fd_ = fd;
  file_end_ = 0;
  error_ = ftruncate(fd, 0) == 0 ? 0 : errno;
}

void Timeline::start(int rank, std::string_view label, Clock::time_point origin, bool mark_rounds) {
  const std::lock_guard lock(mutex_);
  rank_ = rank;
  origin_ = origin;
  mark_rounds_ = mark_rounds;
  lanes_.clear();
  free_lanes_.clear();
  events_.clear();
  add_event('M', 0, R"("name":"process_name","args":{"name":)" + json_string(label) + "}");
  if (rank_ == 0) {
    // This gives the wall-clock time of time zero, under Horovod's name for it.
    const auto zero = std::chrono::system_clock::now().time_since_epoch() - (Clock::now() - origin);
    add_event('M', 0,
              R"("name":"clock","args":{"start_time_since_epoch_in_micros":)" +
                  std::to_string(zero / std::chrono::microseconds(1)) + "}");
    write_locked(std::exchange(events_, {}));
  }
  recording_ = true;
}

int Timeline::close() {
  const std::lock_guard lock(mutex_);
  fd_ = -1;
  return std::exchange(error_, 0);
}

void Timeline::add_event(char phase, int lane, std::string_view fields) {
  const long long nanoseconds = std::max<long long>(0, (Clock::now() - origin_).count());
  // Processes and threads are numbered from 1, since viewers give 0 a meaning of its own.
  char head[128];
  std::snprintf(head, sizeof head, ",\n{\"ph\":\"%c\",\"pid\":%d,\"tid\":%d,\"ts\":%lld.%03lld",
                phase, rank_ + 1, lane + 1, nanoseconds / 1000, nanoseconds % 1000);
  events_.append(head).append(fields.empty() ? "" : ",").append(fields).append("}");
  has_events_ = true;
}

void Timeline::begin(const Operation& operation, std::string_view phase,
                     std::string_view category) {
  std::string kind = kKindNames[static_cast<int>(operation.kind)];
  std::string name = std::string(phase) + " " + kind;
  if (operation.named) name.append(".").append(*operation.name());
  for (char& letter : kind) letter += 'A' - 'a';
  add_event('B', operation.timeline_lane,
            "\"name\":" + json_string(name) + ",\"cat\":\"" + std::string(category) + kind +
                "\",\"args\":{\"bytes\":" + std::to_string(operation.bytes) + "}");
}

void Timeline::on_submit(Operation& operation) {
  if (!recording() || operation.kind == Kind::kLeave) return;
  const std::lock_guard lock(mutex_);
  if (free_lanes_.empty()) {
    free_lanes_.insert(static_cast<int>(lanes_.size()));
    lanes_.push_back(nullptr);
  }
  operation.timeline_lane = free_lanes_.extract(free_lanes_.begin()).value();
  lanes_[operation.timeline_lane] = &operation;
  begin(operation, "wait", "NEGOTIATE_");  // The categories are Horovod's.
}

void Timeline::on_match(const Operation& operation) {
  if (!recording()) return;
  const std::lock_guard lock(mutex_);
  if (!is_shown(operation)) return;
  add_event('E', operation.timeline_lane, "");
  begin(operation, "transfer", "");
}

void Timeline::on_finish(const Operation& operation) {
  if (!recording()) return;
  const std::lock_guard lock(mutex_);
  if (!is_shown(operation)) return;
  add_event('E', operation.timeline_lane, "");
  lanes_[operation.timeline_lane] = nullptr;
  free_lanes_.insert(operation.timeline_lane);
}

// An operation that was submitted before this recording began is not shown.
bool Timeline::is_shown(const Operation& operation) const {
  const size_t lane = operation.timeline_lane;
  return lane < lanes_.size() && lanes_[lane] == &operation;
}

void Timeline::on_round() {
  if (!recording()) return;
  const std::lock_guard lock(mutex_);
  if (mark_rounds_) add_event('i', 0, R"("name":"CYCLE_START","s":"p")");
}

std::string Timeline::take_events() {
  const std::lock_guard lock(mutex_);
  has_events_ = false;
  std::string events = std::exchange(events_, {});
  if (rank_ != 0) return events;
  write_locked(events);
  return {};
}

void Timeline::write(std::string_view events) {
  const std::lock_guard lock(mutex_);
  write_locked(events);
}

void Timeline::write_locked(std::string_view events) {
  if (fd_ < 0 || error_ != 0 || events.empty()) return;
  std::string text = std::string(events).append(kClosing);
  if (file_end_ == 0) text[0] = '[';
  if (write_at(fd_, text, file_end_)) {
    file_end_ += events.size();
    return;
  }
  error_ = errno;
  // The disk is probably full. What was written before stays readable.
  if (ftruncate(fd_, file_end_) == 0) write_at(fd_, kClosing, file_end_);
}

}  // namespace ringreduce
