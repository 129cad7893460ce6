#include "collectives/pairwise.h"

#include <algorithm>
#include <cstring>

namespace ringreduce {
namespace {

// Below this, the system call and the receipt cost more than a second copy.
constexpr size_t kSmallestOffer = 256 << 10;
constexpr size_t kBytesPerStep = 4 << 20;
// A block of this size would not stay in cache anyway.
constexpr size_t kSmallestStreamed = 32 << 20;

}  // namespace

bool Pairwise::offers(size_t bytes) const {
  return bytes >= kSmallestOffer && link_.can_read_peers();
}

void Pairwise::set_blocks(int peer, const std::byte* to_send, size_t bytes_sent, std::byte* to_fill,
                          size_t bytes_received) {
  const bool own = peer == link_.rank();
  if (own && to_send == to_fill) bytes_sent = 0;  // the root of a broadcast in place
  if (own) streams_own_ = bytes_sent >= kSmallestStreamed;
  outgoing_[peer] = {to_send, bytes_sent, !own && offers(bytes_sent)};
  incoming_[peer] = {to_fill, bytes_received, !own && offers(bytes_received)};
  receipts_left_ += outgoing_[peer].receipt_due + incoming_[peer].receipt_due;
}

void Pairwise::start() {
  send_distance_ = receive_distance_ = 1;
  running_ = true;
}

bool Pairwise::advance() {
  bool moved = send();
  moved |= receive();
  // Receipts follow all blocks, so that neither can be taken for the other.
  const bool blocks_done = std::min(send_distance_, receive_distance_) == link_.size();
  if (blocks_done) moved |= exchange_receipts();
  if (moved || copy_own()) return true;
  running_ = !blocks_done || receipts_left_ > 0 || !link_.flush();
  return !running_;
}

bool Pairwise::send() {
  for (; send_distance_ < link_.size(); ++send_distance_) {
    const int peer = link_.neighbour(send_distance_);
    auto& block = outgoing_[peer];
    if (block.left == 0) continue;
    std::optional<Packet> packet = link_.try_acquire();
    if (!packet) return false;
    if (block.receipt_due) {
      const auto address = reinterpret_cast<uintptr_t>(block.take(block.left));
      packet->size = sizeof address;
      std::memcpy(packet->data, &address, sizeof address);
    } else {
      packet->size = static_cast<uint32_t>(std::min(block.left, link_.packet_bytes()));
      isa_.copy(block.take(packet->size), packet->data, packet->size);
    }
    link_.send(peer, *packet);
    return true;
  }
  return false;
}

bool Pairwise::receive() {
  for (; receive_distance_ < link_.size(); ++receive_distance_) {
    const int peer = link_.neighbour(-receive_distance_);
    auto& block = incoming_[peer];
    if (block.left == 0) continue;
    if (offered_ != 0) {
      const size_t bytes = std::min(block.left, kBytesPerStep);
      link_.read_peer(peer, offered_, block.take(bytes), bytes);
      offered_ = block.left > 0 ? offered_ + bytes : 0;
      return true;
    }
    const std::optional<Packet> packet = link_.try_receive(peer);
    if (!packet) return false;
    if (block.receipt_due) {
      std::memcpy(&offered_, packet->data, sizeof offered_);
    } else {
      isa_.copy(packet->data, block.take(packet->size), packet->size);
    }
    link_.release(*packet);
    return true;
  }
  return false;
}

bool Pairwise::exchange_receipts() {
  const int before = receipts_left_;
  for (int peer = 0; peer < link_.size() && receipts_left_ > 0; ++peer) {
    if (const auto packet = incoming_[peer].receipt_due ? link_.try_acquire() : std::nullopt) {
      link_.send(peer, *packet);
      incoming_[peer].receipt_due = false;
      --receipts_left_;
    }
    if (const auto packet = outgoing_[peer].receipt_due ? link_.try_receive(peer) : std::nullopt) {
      link_.release(*packet);
      outgoing_[peer].receipt_due = false;
      --receipts_left_;
    }
  }
  return receipts_left_ < before;
}

// Fills the time in which there is nothing to do for the peers.
bool Pairwise::copy_own() {
  auto& from = outgoing_[link_.rank()];
  const size_t bytes = std::min(from.left, link_.packet_bytes());
  if (bytes == 0) return false;
  std::byte* to = incoming_[link_.rank()].take(bytes);
  if (streams_own_) {
    isa_.stream(from.take(bytes), to, bytes);
  } else {
    std::memcpy(to, from.take(bytes), bytes);
  }
  return true;
}

}  // namespace ringreduce
