// Sends blocks straight from rank to rank, as an alltoall must.
//
// A rank sends to the next rank first, then to the one after, and receives in the opposite
// direction. So every pair is served in the same turn at both ends, and no rank is swamped.
//
// Where ranks can read each other's memory, a large block is only *offered*, by its address. That
// is one copy instead of two. The reader then sends a receipt, which frees the sender.
#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "links/link.h"

namespace ringreduce {

class Pairwise {
 public:
  explicit Pairwise(Link& link) : link_(link), outgoing_(link.size()), incoming_(link.size()) {}

  // Would a block of this size be offered rather than sent?
  bool offers(size_t bytes) const;

  // Call this for every rank, this one included, and then start().
  void set_blocks(int peer, const std::byte* to_send, size_t bytes_sent, std::byte* to_fill,
                  size_t bytes_received);
  void start();

  // Does a bounded amount of work without blocking, and says whether there was any.
  bool advance();
  bool done() const { return !running_; }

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

  bool send();
  bool receive();
  bool copy_own();
  bool exchange_receipts();

  Link& link_;
  const InstructionSet& isa_ = best_instruction_set();
  std::vector<Block<const std::byte>> outgoing_;
  std::vector<Block<std::byte>> incoming_;
  int send_distance_ = 0, receive_distance_ = 0;
  uintptr_t offered_ = 0;  // the next address to read in the current peer, once it has offered
  int receipts_left_ = 0;
  bool streams_own_ = false, running_ = false;
};

}  // namespace ringreduce
