// The pipelined ring, which runs allreduce, reducescatter, allgather and broadcast.
//
// The data is divided into one *segment* for each rank, made of *pieces* of the caller's arrays.
// Rank s loads segment s into packets, and each packet *hops* from rank to rank. With N ranks:
//
//   reduce   on each of the first N - 1 hops the receiver folds its own input into the packet
//   spread   on each of the next N - 1 hops the receiver copies the packet to its output
//
// An allreduce does both, and a reducescatter only reduces. An allgather only spreads, as does a
// broadcast, which has one segment.
// A rank serves whatever packet arrives, so segments overlap freely, and memory does not grow with
// the message.
#pragma once

#include <vector>

#include "links/link.h"
#include "ring/reduction.h"

namespace ringreduce {

class Ring {
 public:
  // With `reloading`, a packet may be sent off again with new data after its last hop. That suits
  // only 2 ranks over shared memory, where the last hop brings it back to the rank that owns it.
  explicit Ring(Link& link, bool reloading = false);

  // Every rank makes the same calls, with its own pointers, and then calls start(). One run may use
  // only one of the three add methods. `input` may equal `output`.
  void add_reduction(const Reduction& reduction, const std::byte* input, std::byte* output,
                     size_t count);
  // Only the `owner` receives the result.
  void add_scatter(const Reduction& reduction, int owner, const std::byte* input, std::byte* output,
                   size_t count);
  void add_spread(int origin, const std::byte* input, std::byte* output, size_t bytes);
  void start();

  // Does a bounded amount of work without blocking, and says whether there was any.
  bool advance();
  // Once this is true, the ring is empty and can be filled again.
  bool done() const { return !running_; }

 private:
  struct Piece {
    const std::byte* input;
    std::byte* output;
    size_t count;
    uint32_t reduction;  // This indexes reductions_, if there are any.
  };

  struct Cursor {
    size_t piece = 0;
    size_t element = 0;
  };

  struct Segment {
    std::vector<Piece> pieces;
    Cursor reduced, spread;  // These show how far this rank has come in each phase.
  };

  bool launching() const;
  bool launch();
  bool relay();
  bool reload(int origin, std::byte* packet);
  uint32_t serve(int position, int origin, std::byte* packet);
  void move_on(Cursor& cursor, const Segment& segment, size_t count);
  void clear();

  Link& link_;
  const bool reloading_;
  const InstructionSet& isa_ = best_instruction_set();
  std::vector<Reduction> reductions_;
  std::vector<Segment> segments_;
  int first_position_ = 0, last_position_ = 0;
  int cursors_left_ = 0;
  bool running_ = false;
};

}  // namespace ringreduce
