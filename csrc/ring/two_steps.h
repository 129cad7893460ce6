// A ring's allreduce in two steps, for data that is too small to be worth the ring's many.
//
// Every rank sends segment s straight to rank s, which adds them in the ring's order and sends the
// result straight back. That is as many bytes and messages as the ring has, but none waits for the
// one before it.
#pragma once

#include <vector>

#include "links/link.h"
#include "ring/reduction.h"

namespace ringreduce {

class TwoSteps {
 public:
  explicit TwoSteps(Link& link) : link_(link), segments_(link.size()) {}

  // These work as Ring's do.
  void add_reduction(const Reduction& reduction, const std::byte* input, std::byte* output,
                     size_t count);
  void start();
  bool advance();
  bool done() const { return !running_; }

 private:
  struct Piece {
    Reduction how;
    const std::byte* input;
    std::byte* output;
    size_t count;

    size_t bytes() const { return count * how.element_bytes(); }
  };

  struct Segment {
    std::vector<Piece> pieces;
    size_t bytes = 0;
  };

  // This shows how far the packets to or from the other ranks have come.
  struct Cursor {
    int distance = 1;
    size_t offset = 0;
  };

  template <class Visit>
  void visit(const Segment& segment, Range bytes, Visit each_part);
  bool send(Cursor& cursor, bool results);
  bool receive(Cursor& cursor, bool results);
  void fold(int position);
  bool is_through(const Cursor& cursor) const { return cursor.distance == link_.size(); }

  Link& link_;
  std::vector<Segment> segments_;
  std::vector<std::byte> received_, partial_;
  Cursor inputs_sent_, inputs_received_, results_sent_, results_received_;
  bool running_ = false;
};

}  // namespace ringreduce
