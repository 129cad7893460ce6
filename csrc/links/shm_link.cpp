#include "links/shm_link.h"

#include <sys/mman.h>
#include <sys/uio.h>

#include <deque>
#include <system_error>
#include <vector>

namespace ringreduce {
namespace {

constexpr size_t kPageBytes = 4096;

constexpr size_t whole_pages(size_t bytes) {
  return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes;
}

// Hands a packet over. The receiver reads the rest once `turn` is the ticket it expects, plus 1.
struct Notice {
  std::atomic<uint32_t> turn;
  uint32_t packet;
  uint32_t size;
  uint16_t sender;
  uint16_t tag;
};

// Each counter has a pair of cache lines to itself, since CPUs prefetch them in pairs.
struct alignas(128) Counter {
  std::atomic<uint32_t> value;
};

enum : uint32_t { kTickets, kReadsForbidden, kFirstReturned };

// Each rank has one region for each link: a ticket counter, a flag that forbids reads, a
// "returned" flag for each packet that it owns, an inbox of notices, and the packets.
struct Layout {
  Layout(int size, uint32_t packets, size_t packet_bytes)
      : packets_per_rank(packets), packet_bytes(packet_bytes) {
    // The inbox has room for every packet there is, so that a send never waits.
    while (inbox_slots < size * packets) inbox_slots *= 2;
    inbox_offset = sizeof(Counter) * (kFirstReturned + packets);
    packets_offset = whole_pages(inbox_offset + inbox_slots * sizeof(Notice));
    region_bytes = packets_offset + packets * packet_bytes;
  }

  uint32_t packets_per_rank;
  size_t packet_bytes;
  uint32_t inbox_slots = 1;
  size_t inbox_offset, packets_offset, region_bytes;
};

// A data packet is large enough to be worth handing over, and small enough to stay in cache.
Layout data_layout(int size) { return {size, 2, 256 << 10}; }
Layout pairs_layout(int size) { return {size, 8, 16 << 10}; }
size_t doorbell_bytes(int size) { return whole_pages(size * sizeof(Doorbell)); }

class ShmLink final : public Link {
 public:
  ShmLink(std::shared_ptr<std::byte> memory, size_t offset, const Layout& layout, int rank,
          int size, std::vector<pid_t> pids)
      : Link(rank, size, layout.packet_bytes),
        memory_(std::move(memory)),
        regions_(memory_.get() + offset),
        layout_(layout),
        pids_(std::move(pids)),
        arrived_(size) {
    for (uint32_t i = 0; i < layout.packets_per_rank; ++i) free_.push_back(first_own_packet() + i);
  }

  std::optional<Packet> try_acquire() override {
    if (free_.empty()) collect_returned();
    if (free_.empty()) return std::nullopt;
    const uint32_t id = free_.back();
    free_.pop_back();
    return Packet{buffer(id), id, 0, 0};
  }

  void send(int peer, const Packet& packet) override {
    const uint32_t ticket = counters(peer)[kTickets].value.fetch_add(1, std::memory_order_acq_rel);
    Notice& notice = slot(peer, ticket);
    notice.packet = packet.id;
    notice.size = packet.size;
    notice.sender = static_cast<uint16_t>(rank());
    notice.tag = static_cast<uint16_t>(packet.tag);
    notice.turn.store(ticket + 1, std::memory_order_release);
    doorbell(peer).ring();
  }

  std::optional<Packet> try_receive(int peer) override {
    std::deque<Packet>& queue = arrived_[peer];
    while (queue.empty()) {
      if (!take_notice()) return std::nullopt;
    }
    const Packet packet = queue.front();
    queue.pop_front();
    --arrived_count_;
    return packet;
  }

  void release(const Packet& packet) override {
    const int owner = packet.id / layout_.packets_per_rank;
    if (owner == rank()) return free_.push_back(packet.id);
    returned(packet.id).store(1, std::memory_order_release);
    doorbell(owner).ring();
  }

  bool has_mail() override { return arrived_count_ > 0 || take_notice(); }
  bool flush() override { return true; }

  bool can_read_peers() const override { return !pids_.empty(); }
  void forbid_reads() override { counters(rank())[kReadsForbidden].value = 1; }

  void read_peer(int peer, uintptr_t address, std::byte* to, size_t bytes) override {
    if (!read_process(pids_[peer], address, to, bytes)) {
      throw std::system_error(errno, std::generic_category(),
                              "cannot read from process " + std::to_string(pids_[peer]));
    }
    confirm_reads(peer);
  }

  void confirm_reads(int peer) override {
    // This is a read-modify-write so that it cannot be moved before the reads.
    if (counters(peer)[kReadsForbidden].value.fetch_add(0) == 0) return;
    const std::string who = pids_.empty() ? "a rank" : "process " + std::to_string(pids_[peer]);
    throw std::runtime_error(who + " gave up on the transfer");
  }

 private:
  bool take_notice() {
    const Notice& notice = slot(rank(), next_ticket_);
    if (notice.turn.load(std::memory_order_acquire) != next_ticket_ + 1) return false;
    arrived_[notice.sender].push_back(
        {buffer(notice.packet), notice.packet, notice.size, notice.tag});
    ++arrived_count_;
    ++next_ticket_;
    return true;
  }

  void collect_returned() {
    for (uint32_t i = 0; i < layout_.packets_per_rank; ++i) {
      const uint32_t id = first_own_packet() + i;
      if (returned(id).load(std::memory_order_acquire) == 0) continue;
      returned(id).store(0, std::memory_order_relaxed);
      free_.push_back(id);
    }
  }

  uint32_t first_own_packet() const { return rank() * layout_.packets_per_rank; }
  std::byte* region(int owner) const { return regions_ + owner * layout_.region_bytes; }
  Counter* counters(int owner) const { return reinterpret_cast<Counter*>(region(owner)); }
  Doorbell& doorbell(int owner) const { return reinterpret_cast<Doorbell*>(memory_.get())[owner]; }

  std::atomic<uint32_t>& returned(uint32_t id) const {
    return counters(id / layout_.packets_per_rank)[kFirstReturned + id % layout_.packets_per_rank]
        .value;
  }

  Notice& slot(int owner, uint32_t ticket) const {
    auto* inbox = reinterpret_cast<Notice*>(region(owner) + layout_.inbox_offset);
    return inbox[ticket & (layout_.inbox_slots - 1)];
  }

  std::byte* buffer(uint32_t id) const {
    return region(id / layout_.packets_per_rank) + layout_.packets_offset +
           id % layout_.packets_per_rank * layout_.packet_bytes;
  }

  std::shared_ptr<std::byte> memory_;
  std::byte* regions_;
  Layout layout_;
  std::vector<pid_t> pids_;
  std::vector<uint32_t> free_;  // It is a stack, so that the next packet is still in cache.
  std::vector<std::deque<Packet>> arrived_;
  size_t arrived_count_ = 0;
  uint32_t next_ticket_ = 0;
};

}  // namespace

bool read_process(pid_t pid, uintptr_t address, void* to, size_t bytes) {
  const iovec local{to, bytes}, remote{reinterpret_cast<void*>(address), bytes};
  errno = EFAULT;  // A short read does not set errno.
  return process_vm_readv(pid, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(bytes);
}

size_t shared_memory_bytes(int size) {
  return doorbell_bytes(size) + 2 * Bulletin::bytes_for(size) +
         size * (data_layout(size).region_bytes + pairs_layout(size).region_bytes);
}

std::shared_ptr<std::byte> map_shared_memory(int fd, int size) {
  const size_t bytes = shared_memory_bytes(size);
  const int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED | MAP_POPULATE;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  return {static_cast<std::byte*>(memory), [bytes](std::byte* start) { munmap(start, bytes); }};
}

Transport shared_memory_transport(std::shared_ptr<std::byte> memory, int rank, int size,
                                  std::vector<pid_t> pids) {
  auto* doorbells = reinterpret_cast<Doorbell*>(memory.get());
  const auto bulletin = [&](int index) {
    std::byte* start = memory.get() + doorbell_bytes(size) + index * Bulletin::bytes_for(size);
    return std::make_unique<Bulletin>(std::shared_ptr<std::byte>(memory, start), doorbells, rank,
                                      size);
  };
  const size_t data_offset = doorbell_bytes(size) + 2 * Bulletin::bytes_for(size);
  const size_t pairs_offset = data_offset + size * data_layout(size).region_bytes;
  return {nullptr,
          std::make_unique<ShmLink>(memory, data_offset, data_layout(size), rank, size, pids),
          std::make_unique<ShmLink>(memory, pairs_offset, pairs_layout(size), rank, size, pids),
          {memory, doorbells + rank},
          true,
          Hosts(std::vector<int>(size)),
          nullptr,
          nullptr,
          bulletin(0),
          bulletin(1)};
}

}  // namespace ringreduce
