#include "network/mpi_link.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <limits>
#include <unordered_map>
#include <vector>

#include "links/link_view.h"
#include "links/packet_pool.h"

namespace ringreduce {
namespace {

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
      : Link(rank, size, limits.packet_bytes),
        comm_(std::move(comm)),
        tag_(tag),
        limits_(limits),
        pool_(limits.packet_bytes) {}

  // After a failure MPI may still use the buffers of unfinished messages.
  ~MpiLink() override { pool_.leak_if_in_use(); }

  std::optional<Packet> try_acquire() override {
    if (sends_.size() >= limits_.to_acquire) flush();
    if (sends_.size() >= limits_.to_acquire) return std::nullopt;
    const uint32_t id = pool_.take();
    return Packet{pool_.data(id), id, 0, 0};
  }

  void send(int peer, const Packet& packet) override {
    Transfer& transfer = sends_.emplace_back(Transfer{packet.id, 0});
    const bool synchronous = (bytes_since_receipt_ += packet.size) >= limits_.bytes_per_receipt;
    if (synchronous) bytes_since_receipt_ = 0;
    comm_->isend(pool_.message(packet.id), pool_.seal(packet), peer, tag_, synchronous,
                 transfer.request);
  }

  std::optional<Packet> try_receive(int peer) override {
    std::deque<Transfer>& receives = receives_[peer];
    if (sends_.size() >= limits_.to_receive) flush();
    // Probing first leaves no receive to cancel at the end, and no buffer tied to a quiet peer.
    while (receives.size() < limits_.receives_per_peer && sends_.size() < limits_.to_receive &&
           comm_->iprobe(peer, tag_)) {
      Transfer& transfer = receives.emplace_back(Transfer{pool_.take(), 0});
      comm_->irecv(pool_.message(transfer.id), sizeof(PacketHeader) + packet_bytes(), peer, tag_,
                   transfer.request);
      ++receive_count_;
    }
    if (receives.empty() || !comm_->test(receives.front().request)) return std::nullopt;
    const uint32_t id = receives.front().id;
    receives.pop_front();
    --receive_count_;
    PacketHeader header;
    std::memcpy(&header, pool_.message(id), sizeof header);
    return Packet{pool_.data(id), id, header.size, header.tag};
  }

  void release(const Packet& packet) override { pool_.give_back(packet.id); }

  bool has_mail() override {
    return receive_count_ > 0 || comm_->iprobe(MpiCommunicator::kAnyPeer, tag_);
  }

  bool flush() override {
    for (auto send = sends_.begin(); send != sends_.end();) {
      if (comm_->test(send->request)) {
        pool_.give_back(send->id);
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

  std::shared_ptr<MpiCommunicator> comm_;
  int tag_;
  Limits limits_;
  PacketPool pool_;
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
          link(4, data_limits(std::max<size_t>(packet_bytes, 16 << 10), 2 << 20)),
          own_host ? own_host->doorbell : std::make_shared<Doorbell>(),
          false,
          hosts,
          own_host ? own_host->data : std::make_shared<LinkView>(link(2, in_waves), neighbours),
          link(3, in_waves)};
}

}  // namespace ringreduce
