// The allreduce for several hosts, which sends each element over the network as seldom as if every
// host had one rank.
//
// A tensor is cut into *blocks*, and a block into *lanes*: as many as the smallest host has ranks.
// On each host, lane l belongs to local rank l. A block passes through three rings:
//
//   scatter   within each host, a reduction leaves the host's total of each lane with its owner
//   cross     the owners of a lane, one on each host, reduce it over the network
//   gather    within each host, the owners spread their lanes
//
// Blocks go in *waves*, so the network carries one wave while the hosts scatter the next and gather
// the last. The totals wait in the output, so they need no other memory.
#pragma once

#include "collectives/ring.h"
#include "links/link_view.h"

namespace ringreduce {

class TwoLevelRing {
 public:
  explicit TwoLevelRing(const Transport& transport);

  // These are as in Ring. If it is `narrowed`, the arrays hold float32, and each wave is converted
  // to `dtype` and back while others travel.
  void add_reduction(DType dtype, Op op, const std::byte* input, std::byte* output, size_t count,
                     bool narrowed);
  void start() { running_ = true; }
  bool advance();
  bool done() const { return !running_; }

  // Does alone what the rings would, given every rank's input. It must fit into one block.
  void reduce_locally(DType dtype, Op op, const std::byte* const* inputs, std::byte* output,
                      size_t count);

 private:
  struct Block {
    DType dtype;
    Op op;
    const std::byte* input;
    std::byte* output;
    size_t count;
    std::byte* wide_output = nullptr;  // set if it is narrowed
  };

  struct Wave {
    std::vector<Block> blocks;
    size_t bytes = 0;
    std::unique_ptr<std::byte[]> narrow_copies;
  };

  Block lane_of(const Block& block, int lane) const;
  void narrow(Wave& wave);
  void widen(Wave& wave);
  bool scatter_is_next() const;
  void fill_scatter(const Wave& wave);
  void fill_cross(const Wave& wave);
  void fill_gather(const Wave& wave);
  bool advance_within_host();
  bool advance_across_hosts();

  const InstructionSet& isa_ = best_instruction_set();
  const Hosts& hosts_;
  const int lanes_, local_rank_, local_size_;
  const size_t block_bytes_;
  LinkView lane_link_;
  Ring within_host_, across_hosts_;
  std::vector<Wave> waves_;
  size_t scattered_ = 0, crossed_ = 0, gathered_ = 0;  // waves
  bool running_ = false;
  std::vector<std::unique_ptr<std::byte[]>> spare_copies_;  // of a block's size each
  std::vector<std::byte> scratch_;
};

}  // namespace ringreduce
