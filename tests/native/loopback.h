// Connects threads by TCP on the loopback interface, with buffers so small that they are often
// full.
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "check.h"
#include "network/tcp_link.h"

inline std::array<int, 2> connected_pair() {
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM, 0), caller = socket(AF_INET, SOCK_STREAM, 0);
  const int yes = 1, bytes = 64 << 10;
  for (const int each : {listener, caller}) {
    setsockopt(each, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
    setsockopt(each, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
  }
  CHECK(bind(listener, generic, length) == 0 && listen(listener, 1) == 0);
  CHECK(getsockname(listener, generic, &length) == 0 && connect(caller, generic, length) == 0);
  const int callee = accept(listener, nullptr, nullptr);
  close(listener);
  return {caller, callee};
}

using Mesh = std::vector<std::shared_ptr<ringreduce::Sockets>>;  // by rank

inline Mesh connect_all(int size) {
  std::vector<std::vector<int>> descriptors(size, std::vector<int>(size, -1));
  Mesh mesh;
  for (int rank = 0; rank < size; ++rank) {
    for (int peer = rank + 1; peer < size; ++peer) {
      const auto [ours, theirs] = connected_pair();
      descriptors[rank][peer] = ours;
      descriptors[peer][rank] = theirs;
    }
    mesh.push_back(std::make_shared<ringreduce::Sockets>(descriptors[rank]));
  }
  return mesh;
}
