// Sends blocks straight from rank to rank, as an alltoall must.
//
// A rank sends to the next rank first, then to the one after, and receives in the opposite
// direction. So every pair is served in the same turn at both ends, and no rank is swamped.
//
// Where ranks can read each other's memory, only the address of a large block is sent. That
// makes one copy instead of two. The reader then sends a receipt, which frees the sender.
#include <algorithm>
#include <cstring>

#include "collectives/choose.h"
#include "collectives/collective.h"
#include "kernels/kernels.h"

namespace ringreduce {
namespace {

constexpr size_t kBytesPerStep = 4 << 20;
// A block of this size would not stay in cache anyway.
constexpr size_t kSmallestStreamed = 32 << 20;

class Pairwise final : public Collective {
 public:
  Pairwise(Link& link, size_t smallest_read)
      : link_(link),
        smallest_read_(smallest_read),
        outgoing_(link.size()),
        incoming_(link.size()) {}

  // The batch holds one operation with one tensor.
  void start(const Batch& batch) override;
  bool advance() override;
  bool done() const override { return !running_; }

 private:
  template <class Byte>
  struct Block {
    Byte* next;
    size_t left;
    bool receipt_due;

    Byte* take(size_t bytes) {
      left -= bytes;
      next += bytes;
      return next - bytes;
    }
  };

  bool is_read(size_t bytes) const { return bytes >= smallest_read_; }
  bool send();
  bool receive();
  bool copy_own();
  bool exchange_receipts();

  Link& link_;
  const size_t smallest_read_;
  const InstructionSet& isa_ = best_instruction_set();
  std::vector<Block<const std::byte>> outgoing_;
  std::vector<Block<std::byte>> incoming_;
  int send_distance_ = 0, receive_distance_ = 0;
  // This is the next address to read in the current peer, or 0 until it has sent one.
  uintptr_t address_ = 0;
  int receipts_left_ = 0;
  bool streams_own_ = false, running_ = false;
};

void Pairwise::start(const Batch& batch) {
  const Operation& operation = *batch[0];
  const bool splits = operation.kind == Kind::kAlltoall;
  const std::byte* input = operation.tensors[0].input;
  for (int peer = 0; peer < link_.size(); ++peer) {
    const size_t sent = splits ? operation.splits[peer] * operation.rows[0].bytes_each
                               : operation.contribution_of(link_.rank(), 0).bytes;
    const auto [output, received] = operation.contribution_of(peer, 0);
    const bool own = peer == link_.rank();
    // The root of a broadcast in place has nothing to copy for itself.
    outgoing_[peer] = {input, own && input == output ? 0 : sent, !own && is_read(sent)};
    incoming_[peer] = {output, received, !own && is_read(received)};
    receipts_left_ += outgoing_[peer].receipt_due + incoming_[peer].receipt_due;
    if (splits) input += sent;
  }
  streams_own_ = outgoing_[link_.rank()].left >= kSmallestStreamed;
  send_distance_ = receive_distance_ = 1;
  running_ = true;
}

bool Pairwise::advance() {
  bool moved = send();
  moved |= receive();
  // Receipts are sent after all blocks, so that a receipt is never mistaken for data.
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
      isa_.hand_over(block.take(packet->size), packet->data, packet->size);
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
    if (address_ != 0) {
      const size_t bytes = std::min(block.left, kBytesPerStep);
      link_.read_peer(peer, address_, block.take(bytes), bytes);
      address_ = block.left > 0 ? address_ + bytes : 0;
      return true;
    }
    const std::optional<Packet> packet = link_.try_receive(peer);
    if (!packet) return false;
    if (block.receipt_due) {
      std::memcpy(&address_, packet->data, sizeof address_);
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

// Copies part of this rank's block for itself. It is called when the peers need nothing.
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

}  // namespace

std::unique_ptr<Collective> make_pairwise(const Transport& transport, size_t smallest_read) {
  return std::make_unique<Pairwise>(*transport.data, smallest_read);
}

}  // namespace ringreduce
