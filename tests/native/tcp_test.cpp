// The TCP link by itself: its parser under a seeded fuzz, lost peers, and its limits on memory.
#include <random>
#include <set>

#include "links/packet_pool.h"
#include "loopback.h"
#include "process/clock.h"

using namespace ringreduce;
using namespace std::chrono_literals;

namespace {

constexpr size_t kPacketBytes = 32 << 10;

struct Frame {
  uint32_t tag;
  std::string data;

  bool operator==(const Frame& other) const { return tag == other.tag && data == other.data; }
};

struct Parsed {
  std::vector<Frame> frames;
  bool refused = false;
};

// This is what a parser that has the whole stream at once makes of it.
Parsed parse_whole(std::string_view stream) {
  Parsed parsed;
  for (PacketHeader header; stream.size() >= sizeof header;) {
    std::memcpy(&header, stream.data(), sizeof header);
    stream.remove_prefix(sizeof header);
    parsed.refused = header.size > kPacketBytes;
    if (parsed.refused || header.size > stream.size()) break;
    parsed.frames.push_back({header.tag, std::string(stream.substr(0, header.size))});
    stream.remove_prefix(header.size);
  }
  return parsed;
}

std::string random_stream(std::mt19937& random) {
  std::string stream;
  for (int frames = random() % 12; frames > 0; --frames) {
    const uint32_t limits[] = {1, 9, 300, 10 << 10, kPacketBytes + 1};
    PacketHeader header{static_cast<uint32_t>(random() % limits[random() % 5]),
                        static_cast<uint32_t>(random())};
    if (random() % 20 == 0) header.size = kPacketBytes + random() % 2;
    stream.append(reinterpret_cast<const char*>(&header), sizeof header);
    for (uint32_t i = 0; i < header.size; ++i) stream += static_cast<char>(i * header.tag >> 8);
  }
  for (int flips = random() % 3 ? 0 : 4; flips > 0 && !stream.empty(); --flips) {
    stream[random() % std::min<size_t>(stream.size(), 64)] = static_cast<char>(random());
  }
  if (random() % 3 == 0) stream.resize(random() % (stream.size() + 1));
  return stream;
}

}  // namespace

TEST(tcp_parses_any_stream_however_it_is_cut_up) {
  int refusals = 0, frames = 0;
  for (int seed = 0; seed < 1500; ++seed) {
    std::mt19937 random(seed);
    const std::string stream = random_stream(random);
    const Mesh mesh = connect_all(2);
    const auto link = make_tcp_link(mesh[0], 0, kPacketBytes, true);
    const auto deadline = Clock::now() + 60s;
    Parsed parsed;
    std::set<uint32_t> buffers;
    try {
      for (size_t sent = 0; mesh[0]->lost_peers().empty();) {
        CHECK(Clock::now() < deadline);
        const size_t piece =
            std::min<size_t>(1 + random() % (1 << random() % 16), stream.size() - sent);
        const auto* next = reinterpret_cast<const std::byte*>(stream.data()) + sent;
        piece ? void(sent += mesh[1]->write(0, next, piece)) : mesh[1]->close();
        while (const auto packet = link->try_receive(1)) {
          parsed.frames.push_back(
              {packet->tag, {reinterpret_cast<char*>(packet->data), packet->size}});
          buffers.insert(packet->id);
          link->release(*packet);
        }
      }
    } catch (const std::runtime_error&) {
      parsed.refused = true;
    }
    const Parsed expected = parse_whole(stream);
    CHECK(parsed.frames == expected.frames && parsed.refused == expected.refused);
    CHECK(buffers.size() <= 1);
    refusals += parsed.refused;
    frames += parsed.frames.size();
  }
  CHECK(refusals > 100 && frames > 3000);
}

TEST(tcp_has_mail_for_what_it_has_read_ahead) {
  const Mesh mesh = connect_all(2);
  const auto link = make_tcp_link(mesh[0], 0, kPacketBytes, false);
  const PacketHeader empty_packets[2] = {};
  mesh[1]->write(0, reinterpret_cast<const std::byte*>(empty_packets), sizeof empty_packets);
  while (!link->try_receive(1)) continue;
  CHECK(link->has_mail() && link->try_receive(1) && !link->has_mail());
}

// Each rank fills its connection and passes every packet on, more than a ring ever does.
TEST(tcp_never_stops_in_a_ring_that_is_full) {
  const Mesh mesh = connect_all(2);
  const std::unique_ptr<Link> links[] = {make_tcp_link(mesh[0], 0, kPacketBytes, true),
                                         make_tcp_link(mesh[1], 1, kPacketBytes, true)};
  int left = 0;
  for (const auto& link : links) {
    std::vector<Packet> extra;
    for (int i = 0; i < 8; ++i) extra.push_back(*link->try_acquire());
    while (auto packet = link->try_acquire()) {
      link->send(link->neighbour(1), {packet->data, packet->id, kPacketBytes, 0});
      ++left;
    }
    for (const Packet& packet : extra) {
      link->send(link->neighbour(1), {packet.data, packet.id, kPacketBytes, 0});
      ++left;
    }
  }
  for (const auto deadline = Clock::now() + 60s; left > 0;) {
    CHECK(Clock::now() < deadline);
    for (const auto& link : links) {
      const auto packet = link->try_receive(link->neighbour(1));
      if (packet && packet->tag == 0) {
        link->send(link->neighbour(1), {packet->data, packet->id, packet->size, 1});
      } else if (packet) {
        link->release(*packet);
        --left;
      }
    }
  }
}
