#include "engine/exchange.h"

#include <algorithm>
#include <cstring>

namespace ringreduce {
namespace {

constexpr int kRadix = 8;
constexpr uint32_t kMoreFollows = 0, kLastFragment = 1;

}  // namespace

void Exchange::start(std::string_view words, const Operation* payload) {
  const uint64_t length = words.size() + (payload ? payload->bytes : 0);
  known_.assign(reinterpret_cast<const char*>(&length), sizeof length).append(words);
  append_payload(known_, payload);
  offsets_.assign({0, known_.size()});
  wake_up_stride_ = kRadix;
  running_ = true;
  begin_step();
}

void Exchange::begin_step() {
  stride_ = static_cast<int>(offsets_.size()) - 1;
  peers_sent_ = peers_received_ = 0;
}

int Exchange::peers_in_step() const { return std::min(kRadix - 1, (link_.size() - 1) / stride_); }

bool Exchange::advance() {
  bool moved = send_wake_ups();
  while (stride_ < link_.size()) {
    moved |= send_step();
    moved |= receive_step();
    if (std::min(peers_sent_, peers_received_) < peers_in_step()) return moved;
    index_messages();
    begin_step();
  }
  running_ = !link_.flush();
  return moved || !running_;
}

// A rank with nothing to say takes part only once a packet arrives. An empty packet to the first
// peer of each later step wakes all ranks in a logarithmic number of hops.
bool Exchange::send_wake_ups() {
  bool moved = false;
  for (; wake_up_stride_ < link_.size(); wake_up_stride_ *= kRadix) {
    std::optional<Packet> packet = link_.try_acquire();
    if (!packet) break;
    packet->size = 0;
    packet->tag = kMoreFollows;
    link_.send(link_.neighbour(wake_up_stride_), *packet);
    moved = true;
  }
  return moved;
}

bool Exchange::send_step() {
  bool moved = false;
  while (wake_up_stride_ >= link_.size() && peers_sent_ < peers_in_step()) {
    std::optional<Packet> packet = link_.try_acquire();
    if (!packet) break;
    const int distance = (peers_sent_ + 1) * stride_;
    const size_t total = offsets_[std::min(stride_, link_.size() - distance)];
    packet->size = static_cast<uint32_t>(std::min(total - bytes_sent_, link_.packet_bytes()));
    std::memcpy(packet->data, known_.data() + bytes_sent_, packet->size);
    bytes_sent_ += packet->size;
    packet->tag = bytes_sent_ == total ? kLastFragment : kMoreFollows;
    link_.send(link_.neighbour(distance), *packet);
    if (bytes_sent_ == total) {
      ++peers_sent_;
      bytes_sent_ = 0;
    }
    moved = true;
  }
  return moved;
}

bool Exchange::receive_step() {
  bool moved = false;
  while (peers_received_ < peers_in_step()) {
    const std::optional<Packet> packet = link_.try_receive(awaited_peer());
    if (!packet) break;
    known_.append(reinterpret_cast<const char*>(packet->data), packet->size);
    if (packet->tag == kLastFragment) ++peers_received_;
    link_.release(*packet);
    moved = true;
  }
  return moved;
}

void Exchange::index_messages() {
  while (offsets_.back() < known_.size()) {
    uint64_t length;
    std::memcpy(&length, known_.data() + offsets_.back(), sizeof length);
    offsets_.push_back(offsets_.back() + sizeof length + length);
  }
}

std::string_view Exchange::message(int rank) const {
  const int index = link_.neighbour(-rank);
  const size_t first = offsets_[index] + sizeof(uint64_t);
  return {known_.data() + first, offsets_[index + 1] - first};
}

int Exchange::awaited_peer() const {
  if (!running_ || peers_received_ == peers_in_step()) return -1;
  return link_.neighbour(-(peers_received_ + 1) * stride_);
}

}  // namespace ringreduce
