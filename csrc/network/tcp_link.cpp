#include "network/tcp_link.h"

#include <linux/sockios.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <deque>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

#include "links/packet_pool.h"

namespace ringreduce {

Sockets::Sockets(std::vector<int> descriptors)
    : descriptors_(std::move(descriptors)),
      lost_(descriptors_.size()),
      epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  epoll_event readable{EPOLLIN, {}};
  for (const int each : descriptors_) {
    if (each < 0 || epoll_ctl(epoll_, EPOLL_CTL_ADD, each, &readable) == 0) continue;
    const int error = errno;
    close();
    throw std::system_error(error, std::generic_category(), "cannot watch a socket");
  }
}

size_t Sockets::read(int peer, std::byte* to, size_t bytes) {
  return moved(peer, recv(descriptors_[peer], to, bytes, MSG_DONTWAIT));
}

size_t Sockets::write(int peer, const std::byte* from, size_t bytes) {
  return moved(peer, send(descriptors_[peer], from, bytes, MSG_DONTWAIT | MSG_NOSIGNAL));
}

size_t Sockets::moved(int peer, long result) {
  if (result > 0) return result;
  if (result == 0 || (errno != EAGAIN && errno != EINTR)) lost_[peer] = true;
  return 0;
}

bool Sockets::any_readable() const {
  epoll_event event;
  return epoll_wait(epoll_, &event, 1, 0) > 0;
}

std::vector<int> Sockets::lost_peers() const {
  std::vector<int> peers;
  for (int peer = 0; peer < size(); ++peer) {
    if (lost_[peer]) peers.push_back(peer);
  }
  return peers;
}

bool Sockets::has_unsent() const {
  return std::any_of(descriptors_.begin(), descriptors_.end(), [](int each) {
    int bytes = 0;
    return each >= 0 && ioctl(each, SIOCOUTQ, &bytes) == 0 && bytes > 0;
  });
}

void Sockets::close() {
  for (int& each : descriptors_) ::close(std::exchange(each, -1));
  ::close(std::exchange(epoll_, -1));
}

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr size_t kControlBytes = 32 << 10, kDataBytes = 256 << 10;
// A header is read along with this much, so that a small packet takes one system call. The rest of
// a large one goes straight to its buffer.
constexpr size_t kReadAhead = 9 << 10;
// No packet is lent, or none received, while this many wait for room in the kernel.
constexpr size_t kMostToAcquire = 2, kMostToReceive = 8;
constexpr Clock::duration kFirstPatience = 20ms;

class TcpLink final : public Link {
 public:
  TcpLink(std::shared_ptr<Sockets> sockets, int rank, size_t packet_bytes, bool holds_back)
      : Link(rank, sockets->size(), packet_bytes),
        sockets_(std::move(sockets)),
        holds_back_(holds_back),
        pool_(packet_bytes),
        incoming_(size()) {}

  std::optional<Packet> try_acquire() override {
    if (outgoing_.size() >= kMostToAcquire) flush();
    if (outgoing_.size() >= kMostToAcquire) return std::nullopt;
    const uint32_t id = pool_.take();
    return Packet{pool_.data(id), id, 0, 0};
  }

  void send(int peer, const Packet& packet) override {
    outgoing_.push_back({peer, packet.id, 0, pool_.seal(packet)});
    flush();
  }

  std::optional<Packet> try_receive(int peer) override {
    flush();
    Incoming& from = incoming_[peer];
    if (!from.packet && (is_held_back() || !begin_packet(peer))) return std::nullopt;
    const Packet packet = *from.packet;
    if (from.filled < packet.size) {
      from.filled += sockets_->read(peer, packet.data + from.filled, packet.size - from.filled);
    }
    if (from.filled < packet.size) return std::nullopt;
    from.packet.reset();
    bytes_read_ahead_ -= sizeof(PacketHeader);
    return packet;
  }

  void release(const Packet& packet) override { pool_.give_back(packet.id); }

  bool has_mail() override { return bytes_read_ahead_ > 0 || sockets_->any_readable(); }

  bool flush() override {
    full_.clear();
    for (auto next = outgoing_.begin(); next != outgoing_.end();) {
      const bool is_full = std::find(full_.begin(), full_.end(), next->peer) != full_.end();
      if (!is_full && write(*next)) {
        pool_.give_back(next->id);
        next = outgoing_.erase(next);
      } else {
        full_.push_back(next++->peer);  // This keeps each peer's packets in order.
      }
    }
    return outgoing_.empty();
  }

 private:
  struct Outgoing {
    int peer;
    uint32_t id;
    size_t written, bytes;
  };

  struct Incoming {
    std::unique_ptr<std::byte[]> ahead;  // What has been read ahead lies from `first` to `last`.
    size_t first = 0, last = 0;
    std::optional<Packet> packet;
    size_t filled = 0;
  };

  // Returns whether all of the message has now been written.
  bool write(Outgoing& message) {
    const std::byte* rest = pool_.message(message.id) + message.written;
    const size_t bytes = sockets_->write(message.peer, rest, message.bytes - message.written);
    if (bytes > 0) stuck_since_.reset();
    return (message.written += bytes) == message.bytes;
  }

  // A rank that cannot pass packets on takes no more, which slows the sender. But the kernel's
  // buffers can shrink, and fill a whole ring. So a rank that is stuck takes one, ever more seldom.
  bool is_held_back() {
    if (!holds_back_ || outgoing_.size() < kMostToReceive) return false;
    const Clock::time_point now = Clock::now();
    if (!stuck_since_) stuck_since_ = now;
    const size_t extra = std::min<size_t>(outgoing_.size() - kMostToReceive, 30);
    return now - *stuck_since_ < kFirstPatience * (1 << extra);
  }

  bool begin_packet(int peer) {
    Incoming& from = incoming_[peer];
    PacketHeader header;
    if (from.last - from.first < sizeof header) {
      if (!from.ahead) from.ahead.reset(new std::byte[kReadAhead]);
      std::memmove(&from.ahead[0], from.ahead.get() + from.first, from.last - from.first);
      from.last -= std::exchange(from.first, 0);
      const size_t bytes = sockets_->read(peer, &from.ahead[from.last], kReadAhead - from.last);
      from.last += bytes;
      bytes_read_ahead_ += bytes;
      if (from.last < sizeof header) return false;
    }
    std::memcpy(&header, &from.ahead[from.first], sizeof header);
    if (header.size > packet_bytes()) {
      throw std::runtime_error("a peer sent a packet of " + std::to_string(header.size) +
                               " bytes, which is too long");
    }
    from.first += sizeof header;
    const uint32_t id = pool_.take();
    from.packet = Packet{pool_.data(id), id, header.size, header.tag};
    from.filled = std::min<size_t>(header.size, from.last - from.first);
    std::memcpy(pool_.data(id), from.ahead.get() + from.first, from.filled);
    from.first += from.filled;
    bytes_read_ahead_ -= from.filled;
    return true;
  }

  const std::shared_ptr<Sockets> sockets_;
  const bool holds_back_;
  PacketPool pool_;
  std::deque<Outgoing> outgoing_;
  std::vector<int> full_;  // Only flush() uses this, which would otherwise allocate it each time.
  std::vector<Incoming> incoming_;
  size_t bytes_read_ahead_ = 0;  // A packet's header counts until the packet has been received.
  std::optional<Clock::time_point> stuck_since_;
};

}  // namespace

std::unique_ptr<Link> make_tcp_link(std::shared_ptr<Sockets> sockets, int rank, size_t packet_bytes,
                                    bool holds_back) {
  return std::make_unique<TcpLink>(std::move(sockets), rank, packet_bytes, holds_back);
}

Transport tcp_transport(std::shared_ptr<Sockets> control, std::shared_ptr<Sockets> data,
                        std::shared_ptr<Sockets> pairs, std::shared_ptr<Sockets> within_host,
                        int rank, Hosts hosts, std::optional<Transport> own_host) {
  // One collective runs at a time, so the ring across hosts can use the link for all other data.
  const std::shared_ptr<Link> for_data = make_tcp_link(std::move(data), rank, kDataBytes, true);
  // A control packet is copied out and released at once, so it need never be held back.
  return {make_tcp_link(std::move(control), rank, kControlBytes, false),
          for_data,
          make_tcp_link(std::move(pairs), rank, kDataBytes, false),
          own_host ? own_host->doorbell : std::make_shared<Doorbell>(),
          false,
          hosts,
          own_host
              ? own_host->data
              : make_tcp_link(std::move(within_host), hosts.local_rank(rank), kDataBytes, true),
          for_data};
}

}  // namespace ringreduce
