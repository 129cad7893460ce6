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
#include "collectives/collective.h"
#include "links/link_view.h"
#include "ring/ring.h"
#include "ring/two_steps.h"

namespace ringreduce {
namespace {

// The size of a full block's segments in the ring across hosts, which is enough to keep the network
// busy. Changing it changes the order of additions, and so the last bits of results.
constexpr size_t kSegmentBytes = 512 << 10;
// How far the scatters may run ahead of the gathers.
constexpr size_t kWavesUnderWay = 3;

// A rank that owns no lane is alone in its ring.
std::vector<int> owners_of_own_lane(const Hosts& hosts, int rank) {
  const int lane = hosts.local_rank(rank);
  return lane < hosts.fewest_ranks() ? hosts.lane(lane) : std::vector{rank};
}

// `Across` is Ring or TwoSteps, which give the same bits.
template <class Across>
class TwoLevelRing final : public Collective {
 public:
  explicit TwoLevelRing(const Transport& transport);

  void start(const Batch& batch) override;
  bool advance() override;
  bool done() const override { return !running_; }

 private:
  struct Block {
    DType dtype;
    Op op;
    const std::byte* input;
    std::byte* output;
    size_t count;
    // If this is set, the arrays hold float32. Each wave is converted to `dtype` and back while
    // others travel.
    std::byte* wide_output = nullptr;
  };

  struct Wave {
    std::vector<Block> blocks;
    size_t bytes = 0;
    std::unique_ptr<std::byte[]> narrow_copies;
  };

  void add(const Tensor& tensor, Op op);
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
  Ring within_host_;
  Across across_hosts_;
  std::vector<Wave> waves_;
  size_t scattered_ = 0, crossed_ = 0, gathered_ = 0;  // These count waves.
  bool running_ = false;
  std::vector<std::unique_ptr<std::byte[]>> spare_copies_;  // Each has block_bytes_.
};

template <class Across>
TwoLevelRing<Across>::TwoLevelRing(const Transport& transport)
    : hosts_(transport.hosts),
      lanes_(hosts_.fewest_ranks()),
      local_rank_(transport.within_host->rank()),
      local_size_(transport.within_host->size()),
      block_bytes_(kSegmentBytes * lanes_ * hosts_.count()),
      lane_link_(transport.across_hosts, owners_of_own_lane(hosts_, transport.data->rank())),
      within_host_(*transport.within_host),
      across_hosts_(lane_link_) {}

template <class Across>
void TwoLevelRing<Across>::start(const Batch& batch) {
  for (const OperationPtr& operation : batch) {
    for (const Tensor& tensor : operation->tensors) add(tensor, operation->op);
  }
  running_ = true;
}

template <class Across>
void TwoLevelRing<Across>::add(const Tensor& tensor, Op op) {
  const size_t element_bytes = info(tensor.dtype).bytes, full = block_bytes_ / element_bytes;
  for (size_t first = 0; first < tensor.count; first += full) {
    const size_t length = std::min(full, tensor.count - first), bytes = length * element_bytes;
    const size_t offset = first * (tensor.narrowed ? sizeof(float) : element_bytes);
    std::byte* output = tensor.output + offset;
    if (waves_.empty() || waves_.back().bytes + bytes > block_bytes_) waves_.emplace_back();
    waves_.back().blocks.push_back({tensor.dtype, op, tensor.input + offset, output, length,
                                    tensor.narrowed ? output : nullptr});
    waves_.back().bytes += bytes;
  }
}

template <class Across>
void TwoLevelRing<Across>::narrow(Wave& wave) {
  const StandardFloatMode float_mode;
  size_t used = 0;
  for (Block& block : wave.blocks) {
    if (!block.wide_output) continue;
    if (!wave.narrow_copies) {
      if (spare_copies_.empty()) spare_copies_.emplace_back(new std::byte[block_bytes_]);
      wave.narrow_copies = std::move(spare_copies_.back());
      spare_copies_.pop_back();
    }
    block.output = wave.narrow_copies.get() + used;
    isa_.convert(DType::kFloat32, block.input, block.dtype, block.output, block.count);
    block.input = block.output;
    used += block.count * info(block.dtype).bytes;
  }
}

template <class Across>
void TwoLevelRing<Across>::widen(Wave& wave) {
  const StandardFloatMode float_mode;
  for (const Block& block : wave.blocks) {
    if (!block.wide_output) continue;
    isa_.convert(block.dtype, block.output, DType::kFloat32, block.wide_output, block.count);
  }
  if (wave.narrow_copies) spare_copies_.push_back(std::move(wave.narrow_copies));
}

template <class Across>
auto TwoLevelRing<Across>::lane_of(const Block& block, int lane) const -> Block {
  const Range range = segment_of(block.count, lane, lanes_);
  const size_t offset = range.first * info(block.dtype).bytes;
  return {block.dtype, block.op, block.input + offset, block.output + offset, range.count};
}

template <class Across>
void TwoLevelRing<Across>::fill_scatter(const Wave& wave) {
  if (local_size_ == 1) return;
  for (const Block& block : wave.blocks) {
    const Reduction how = Reduction::within_host(block.dtype, block.op, local_size_);
    for (int owner = 0; owner < lanes_; ++owner) {
      const Block lane = lane_of(block, owner);
      within_host_.add_scatter(how, owner, lane.input, lane.output, lane.count);
    }
  }
}

template <class Across>
void TwoLevelRing<Across>::fill_cross(const Wave& wave) {
  if (local_rank_ >= lanes_) return;
  for (const Block& block : wave.blocks) {
    const Block lane = lane_of(block, local_rank_);
    const std::byte* hosts_total = local_size_ == 1 ? lane.input : lane.output;
    across_hosts_.add_reduction(Reduction::across(hosts_, block.dtype, block.op), hosts_total,
                                lane.output, lane.count);
  }
}

template <class Across>
void TwoLevelRing<Across>::fill_gather(const Wave& wave) {
  if (local_size_ == 1) return;
  for (const Block& block : wave.blocks) {
    for (int owner = 0; owner < lanes_; ++owner) {
      const Block lane = lane_of(block, owner);
      within_host_.add_spread(owner, lane.output, lane.output, lane.count * info(lane.dtype).bytes);
    }
  }
}

// Scatters and gathers share one ring, so a host's ranks must choose alike whatever their timing.
template <class Across>
bool TwoLevelRing<Across>::scatter_is_next() const {
  return scattered_ < std::min(waves_.size(), gathered_ + kWavesUnderWay);
}

template <class Across>
bool TwoLevelRing<Across>::advance_within_host() {
  const bool scattering = scatter_is_next();
  if (within_host_.done()) {
    if (!scattering && gathered_ == crossed_) return false;
    if (scattering) {
      narrow(waves_[scattered_]);
      fill_scatter(waves_[scattered_]);
    } else {
      fill_gather(waves_[gathered_]);
    }
    within_host_.start();
  }
  const bool moved = within_host_.advance();
  if (!within_host_.done()) return moved;
  if (scattering) {
    ++scattered_;
  } else {
    widen(waves_[gathered_++]);
  }
  return true;
}

template <class Across>
bool TwoLevelRing<Across>::advance_across_hosts() {
  if (across_hosts_.done()) {
    if (crossed_ == scattered_) return false;
    fill_cross(waves_[crossed_]);
    across_hosts_.start();
  }
  const bool moved = across_hosts_.advance();
  if (across_hosts_.done()) ++crossed_;
  return moved;
}

template <class Across>
bool TwoLevelRing<Across>::advance() {
  bool moved = advance_within_host();
  moved |= advance_across_hosts();
  if (gathered_ < waves_.size()) return moved;
  waves_.clear();
  scattered_ = crossed_ = gathered_ = 0;
  running_ = false;
  return true;
}

}  // namespace

std::unique_ptr<Collective> make_two_level_ring(const Transport& transport) {
  return std::make_unique<TwoLevelRing<Ring>>(transport);
}

std::unique_ptr<Collective> make_two_level_steps(const Transport& transport) {
  return std::make_unique<TwoLevelRing<TwoSteps>>(transport);
}

}  // namespace ringreduce
