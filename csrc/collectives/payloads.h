// Finishes a small operation from the data that the ranks have sent with their announcements. Each
// rank does this alone, adding in the rings' order, so the bits are those that a ring would give.
#pragma once

#include "links/link.h"
#include "operations/operation.h"

namespace ringreduce {

class Payloads {
 public:
  explicit Payloads(const Transport& transport)
      : hosts_(transport.hosts), shared_memory_(transport.shared_memory), next_(hosts_.size()) {}

  // Returns false, having done nothing, unless every rank has sent all of its data.
  bool try_finish(Operation& operation, const std::vector<Announcement>& by_rank);

 private:
  void reduce(const Tensor& tensor, Op op);
  void reduce_in_two_levels(DType dtype, Op op, std::byte* output, size_t count);

  const Hosts& hosts_;
  const bool shared_memory_;
  std::vector<const std::byte*> next_;  // For each rank, this is where the current tensor starts.
  std::vector<std::byte> scratch_;
};

}  // namespace ringreduce
