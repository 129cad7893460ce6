// Finishes a small operation from the data that the ranks have sent with their announcements. It
// adds in the rings' order, so the bits are those that a ring would give.
#pragma once

#include "collectives/posted_reduction.h"
#include "links/link.h"
#include "operations/operation.h"

namespace ringreduce {

class Payloads {
 public:
  explicit Payloads(const Transport& transport)
      : hosts_(transport.hosts),
        rank_(transport.data->rank()),
        bulletin_(transport.rounds.get()),
        posted_(hosts_.size()),
        next_(hosts_.size()) {}

  void end_round() { has_shared_ = false; }

  // Returns false, having done nothing, unless every rank has sent all of its data.
  bool try_finish(Operation& operation, const std::vector<Announcement>& by_rank);

 private:
  void reduce(const Operation& operation);
  void scatter(const Operation& operation);
  bool try_alltoall(const Operation& operation, const std::vector<Announcement>& by_rank);
  void reduce_in_two_levels(DType dtype, Op op, std::byte* output, size_t count);

  const Hosts& hosts_;
  const InstructionSet& isa_ = best_instruction_set();
  const int rank_;
  Bulletin* const bulletin_;
  bool has_shared_ = false;  // The ranks have shared the work of an operation in this round.
  PostedReduction posted_;
  std::vector<const std::byte*> next_;  // For each rank, this is where the current tensor starts.
  std::vector<std::byte> scratch_;
};

}  // namespace ringreduce
