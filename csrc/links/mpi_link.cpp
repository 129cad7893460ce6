#include "links/mpi_link.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <limits>
#include <unordered_map>
#include <vector>

#include "links/link_view.h"

namespace ringreduce {
namespace {

// This is sent just before the packet's data.
struct Header {
  uint32_t size;
  uint32_t tag;
};

struct alignas(64) CacheLine {
  std::byte bytes[64];
};

struct Limits {
  size_t packet_bytes;
  // A packet is lent, or a receive started, only while fewer sends than these are unfinished. The
  // two differ by more than receives_per_peer, so a ring can never fill up and stop.
  size_t to_acquire;
  size_t to_receive;
  size_t receives_per_peer;
  // Ordinary sends could pile up without limit in a slower receiver's MPI, so now and then one is
  // synchronous. That costs the link a little idle time.
  size_t bytes_per_receipt;
};

constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();
// A control packet is copied out and released at once, so it need never be held back.
constexpr Limits kControl{32 << 10, 16, kUnlimited, 3, kUnlimited};

Limits data_limits(size_t packet_bytes, size_t bytes_per_receipt) {
  const size_t packets = std::max<size_t>(4, (1 << 20) / packet_bytes);
  return {packet_bytes, packets, 2 * packets, packets * 3 / 4, bytes_per_receipt};
}

class MpiLink final : public Link {
 public:
  MpiLink(std::shared_ptr<MpiCommunicator> comm, int tag, Limits limits, int rank, int size)
      : Link(rank, size, limits.packet_bytes), comm_(std::move(comm)), tag_(tag), limits_(limits) {}

  ~MpiLink() override {
    // After a failure MPI may still use the buffers of unfinished messages.
    if (free_.size() == buffers_.size()) return;
    for (auto& buffer : buffers_) static_cast<void>(buffer.release());
  }

  std::optional<Packet> try_acquire() override {
    if (sends_.size() >= limits_.to_acquire) flush();
    if (sends_.size() >= limits_.to_acquire) return std::nullopt;
    const uint32_t id = take_buffer();
    return Packet{data(id), id, 0, 0};
  }

  void send(int peer, const Packet& packet) override {
    const Header header{packet.size, packet.tag};
    std::memcpy(message(packet.id), &header, sizeof header);
    Transfer& transfer = sends_.emplace_back(Transfer{packet.id, 0});
    const bool synchronous = (bytes_since_receipt_ += packet.size) >= limits_.bytes_per_receipt;
    if (synchronous) bytes_since_receipt_ = 0;
    comm_->isend(message(packet.id), sizeof header + packet.size, peer, tag_, synchronous,
                 transfer.request);
  }

  std::optional<Packet> try_receive(int peer) override {
    std::deque<Transfer>& receives = receives_[peer];
    if (sends_.size() >= limits_.to_receive) flush();
    // Probing first leaves no receive to cancel at the end, and no buffer tied to a quiet peer.
    while (receives.size() < limits_.receives_per_peer && sends_.size() < limits_.to_receive &&
           comm_->iprobe(peer, tag_)) {
      Transfer& transfer = receives.emplace_back(Transfer{take_buffer(), 0});
      comm_->irecv(message(transfer.id), sizeof(Header) + packet_bytes(), peer, tag_,
                   transfer.request);
      ++receive_count_;
    }
    if (receives.empty() || !comm_->test(receives.front().request)) return std::nullopt;
    const uint32_t id = receives.front().id;
    receives.pop_front();
    --receive_count_;
    Header header;
    std::memcpy(&header, message(id), sizeof header);
    return Packet{data(id), id, header.size, header.tag};
  }

  void release(const Packet& packet) override { free_.push_back(packet.id); }

  bool has_mail() override {
    return receive_count_ > 0 || comm_->iprobe(MpiCommunicator::kAnyPeer, tag_);
  }

  bool flush() override {
    for (auto send = sends_.begin(); send != sends_.end();) {
      if (comm_->test(send->request)) {
        free_.push_back(send->id);
        send = sends_.erase(send);
      } else {
        ++send;
      }
    }
    return sends_.empty();
  }

 private:
  struct Transfer {
    uint32_t id;
    MpiCommunicator::Request request;
  };

  std::byte* data(uint32_t id) const {
    return reinterpret_cast<std::byte*>(buffers_[id].get()) + sizeof(CacheLine);
  }
  std::byte* message(uint32_t id) const { return data(id) - sizeof(Header); }

  uint32_t take_buffer() {
    if (free_.empty()) {
      buffers_.push_back(std::make_unique<CacheLine[]>(1 + packet_bytes() / sizeof(CacheLine)));
      return static_cast<uint32_t>(buffers_.size() - 1);
    }
    const uint32_t id = free_.back();
    free_.pop_back();
    return id;
  }

  std::shared_ptr<MpiCommunicator> comm_;
  int tag_;
  Limits limits_;
  std::vector<std::unique_ptr<CacheLine[]>> buffers_;
  std::vector<uint32_t> free_;
  std::vector<Transfer> sends_;
  std::unordered_map<int, std::deque<Transfer>> receives_;
  size_t receive_count_ = 0;
  size_t bytes_since_receipt_ = 0;
};

}  // namespace

Transport mpi_transport(std::shared_ptr<MpiCommunicator> comm, int rank, Hosts hosts,
                        size_t packet_bytes, std::optional<Transport> own_host) {
  const auto link = [&](int tag, Limits limits) {
    return std::make_unique<MpiLink>(comm, tag, limits, rank, hosts.size());
  };
  // A wave of the two-level ring ends before the next begins, so it needs no synchronous sends.
  const Limits in_waves = data_limits(packet_bytes, kUnlimited);
  const std::vector<int>& neighbours = hosts.ranks_on(hosts.host_of(rank));
  return {link(0, kControl),
          link(1, data_limits(packet_bytes, 2 << 20)),
          own_host ? own_host->doorbell : std::make_shared<Doorbell>(),
          false,
          hosts,
          own_host ? own_host->data : std::make_shared<LinkView>(link(2, in_waves), neighbours),
          link(3, in_waves)};
}

}  // namespace ringreduce
