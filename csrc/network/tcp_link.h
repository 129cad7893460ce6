// Links over TCP, for jobs without MPI. Python connects the sockets, and has each peer prove that
// it belongs to the job, before they come here.
#pragma once

#include <atomic>
#include <vector>

#include "links/link.h"

namespace ringreduce {

// One connected socket for each peer. A link drives them, and other threads may call the rest.
class Sockets {
 public:
  // It owns the descriptors. A rank has -1 for itself.
  explicit Sockets(std::vector<int> descriptors);
  ~Sockets() { close(); }
  Sockets(const Sockets&) = delete;
  Sockets& operator=(const Sockets&) = delete;

  int size() const { return static_cast<int>(descriptors_.size()); }

  // These never block, and return how many bytes have moved. A peer whose connection has ended
  // moves none, and is lost from then on.
  size_t read(int peer, std::byte* to, size_t bytes);
  size_t write(int peer, const std::byte* from, size_t bytes);
  // Has any peer sent something, or ended its connection?
  bool any_readable() const;

  std::vector<int> lost_peers() const;
  // Is the kernel still holding bytes that a peer has not acknowledged?
  bool has_unsent() const;
  // Only a forked child may call this while there is a link. Its parent's connections go on.
  void close();

 private:
  size_t moved(int peer, long result);

  std::vector<int> descriptors_;
  std::vector<std::atomic<bool>> lost_;
  int epoll_;
};

// `packet_bytes` is a multiple of 64. A peer that sends a longer packet makes the link throw. A
// link that `holds_back` stops receiving while it cannot send.
std::unique_ptr<Link> make_tcp_link(std::shared_ptr<Sockets> sockets, int rank, size_t packet_bytes,
                                    bool holds_back);

// `control`, `data` and `pairs` reach all ranks. This host's ranks have either shared memory in
// `own_host`, or sockets of their own in `within_host`.
Transport tcp_transport(std::shared_ptr<Sockets> control, std::shared_ptr<Sockets> data,
                        std::shared_ptr<Sockets> pairs, std::shared_ptr<Sockets> within_host,
                        int rank, Hosts hosts, std::optional<Transport> own_host);

}  // namespace ringreduce
