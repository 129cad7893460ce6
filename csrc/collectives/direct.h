// The allreduce of arrays that every rank has mapped, which needs no packets for the data.
//
// Rank s reduces segment s where it lies, in the ring's order and with its kernels, and writes the
// result to every rank's array. Ranks *meet* before and after: each tells all others, and hears
// from them.
#pragma once

#include <vector>

#include "collectives/reduction.h"
#include "links/link.h"

namespace ringreduce {

class Direct {
 public:
  explicit Direct(Link& link) : link_(link) {}

  // `own` is this rank's array. The next rank's lies `stride` bytes further on.
  void add_reduction(const Reduction& reduction, std::byte* own, size_t stride, size_t count);
  // A rank that can no longer offer its arrays is not `able`, and adds none.
  void start(bool able);

  // Does a bounded amount of work without blocking, and says whether there was any.
  bool advance();
  bool done() const { return phase_ == Phase::kDone; }
  // Once it is done. If a rank was not able, no array has been touched, and all know.
  bool all_were_able() const { return all_able_; }

 private:
  enum class Phase { kGreeting, kReducing, kParting, kDone };

  struct Piece {
    Reduction reduction;
    std::byte* first;  // what is left of this rank's segment, in rank 0's array
    size_t stride, count;
  };

  void enter(Phase phase);
  bool meet();
  bool have_met() const { return std::min(told_, heard_) == link_.size() - 1; }
  void reduce_chunk(Piece& piece);

  Link& link_;
  const InstructionSet& isa_ = best_instruction_set();
  std::vector<Piece> pieces_;
  std::vector<std::byte> wide_partial_;
  Phase phase_ = Phase::kDone;
  int told_ = 0, heard_ = 0;
  bool all_able_ = true;
};

}  // namespace ringreduce
