// The buffers of a link over a network. Each has room for a header just before its data.
#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "links/link.h"

namespace ringreduce {

struct PacketHeader {
  uint32_t size;
  uint32_t tag;
};

class PacketPool {
 public:
  // `packet_bytes` is a multiple of 64.
  explicit PacketPool(size_t packet_bytes) : lines_(1 + packet_bytes / sizeof(CacheLine)) {}

  uint32_t take() {
    if (free_.empty()) {
      buffers_.push_back(std::make_unique<CacheLine[]>(lines_));
      return static_cast<uint32_t>(buffers_.size() - 1);
    }
    const uint32_t id = free_.back();
    free_.pop_back();
    return id;
  }
  void give_back(uint32_t id) { free_.push_back(id); }

  std::byte* data(uint32_t id) const { return message(id) + sizeof(PacketHeader); }
  // A message is a packet's header and its data.
  std::byte* message(uint32_t id) const {
    return reinterpret_cast<std::byte*>(buffers_[id].get()) + sizeof(CacheLine) -
           sizeof(PacketHeader);
  }

  // Writes the packet's header, and returns the length of its message.
  size_t seal(const Packet& packet) const {
    const PacketHeader header{packet.size, packet.tag};
    std::memcpy(message(packet.id), &header, sizeof header);
    return sizeof header + packet.size;
  }

  // If any buffer is still taken, this keeps all of them from ever being freed.
  void leak_if_in_use() {
    if (free_.size() == buffers_.size()) return;
    for (auto& buffer : buffers_) static_cast<void>(buffer.release());
  }

 private:
  struct alignas(64) CacheLine {
    std::byte bytes[64];
  };

  size_t lines_;
  std::vector<std::unique_ptr<CacheLine[]>> buffers_;
  std::vector<uint32_t> free_;
};

}  // namespace ringreduce
