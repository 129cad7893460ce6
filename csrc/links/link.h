// The point-to-point interface that every collective is written against.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "links/bulletin.h"
#include "links/doorbell.h"
#include "links/hosts.h"

namespace ringreduce {

// A buffer lent by a link. Whoever holds it may read and write it, then sends or releases it.
struct Packet {
  std::byte* data;
  uint32_t id;    // Only the link uses this.
  uint32_t size;  // This many bytes are in use.
  uint32_t tag;   // The sender chooses this. Only 16 bits are sure to arrive.
};

// Packets from one rank to another arrive in order. No call blocks, and one thread calls at a time.
//
// A received packet can be changed and sent on, so a partial sum travels round the ring without
// being copied. Packets are few: running out of them is what holds a fast sender back.
class Link {
 public:
  Link(int rank, int size, size_t packet_bytes)
      : rank_(rank), size_(size), packet_bytes_(packet_bytes) {}
  virtual ~Link() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  size_t packet_bytes() const { return packet_bytes_; }

  // The rank `distance` places further round the ring, or back if it is negative.
  int neighbour(int distance) const {
    const int place = rank_ + distance;  // less than one lap away, which saves a division
    return place < 0 ? place + size_ : place < size_ ? place : place - size_;
  }

  virtual std::optional<Packet> try_acquire() = 0;
  virtual void send(int peer, const Packet& packet) = 0;
  virtual std::optional<Packet> try_receive(int peer) = 0;
  virtual void release(const Packet& packet) = 0;

  // Has any peer sent a packet that was not received yet?
  virtual bool has_mail() = 0;
  // True once all that was sent will arrive with no more calls from this rank.
  virtual bool flush() = 0;

  // Some links can copy straight out of a peer's own memory. That throws if the peer has died, or
  // has called forbid_reads(), as it must before it frees memory that a peer may read.
  virtual bool can_read_peers() const { return false; }
  virtual void read_peer(int /*peer*/, uintptr_t /*address*/, std::byte* /*to*/, size_t /*bytes*/) {
  }
  virtual void forbid_reads() {}
  // Call this after reading a peer's memory in another way. It throws if the peer forbade reads.
  virtual void confirm_reads(int /*peer*/) {}

 private:
  int rank_, size_;
  size_t packet_bytes_;
};

// Separate links, so that matching an operation never queues behind another's data.
struct Transport {
  std::unique_ptr<Link> control;  // It is null if there are bulletins.
  std::shared_ptr<Link> data;
  std::unique_ptr<Link> pairs;  // This carries sends and receives, in packets of 16 KiB or more.
  std::shared_ptr<Doorbell> doorbell;
  bool shared_memory;  // If so, peers ring the doorbell, and sending a byte costs little.
  Hosts hosts;
  // The two-level ring uses these if there are several hosts. The first has only this host's ranks.
  std::shared_ptr<Link> within_host = nullptr, across_hosts = nullptr;
  // Ranks that all share memory have one for the engine's rounds, and one for transfers.
  std::unique_ptr<Bulletin> rounds = nullptr, staging = nullptr;
};

}  // namespace ringreduce
