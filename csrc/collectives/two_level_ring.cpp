#include "collectives/two_level_ring.h"

namespace ringreduce {
namespace {

// Of a full block, in the ring across hosts: enough packets to keep the network busy. The order of
// additions depends on this, and so do the last bits of results.
constexpr size_t kSegmentBytes = 512 << 10;
// How far the scatters may run ahead of the gathers.
constexpr size_t kWavesUnderWay = 3;

// A rank that owns no lane is alone in its ring.
std::vector<int> owners_of_own_lane(const Hosts& hosts, int rank) {
  const int lane = hosts.local_rank(rank);
  if (lane >= hosts.fewest_ranks()) return {rank};
  std::vector<int> owners;
  for (int host = 0; host < hosts.count(); ++host) owners.push_back(hosts.ranks_on(host)[lane]);
  return owners;
}

}  // namespace

TwoLevelRing::TwoLevelRing(const Transport& transport)
    : hosts_(transport.hosts),
      lanes_(hosts_.fewest_ranks()),
      local_rank_(transport.within_host->rank()),
      local_size_(transport.within_host->size()),
      block_bytes_(kSegmentBytes * lanes_ * hosts_.count()),
      lane_link_(transport.across_hosts, owners_of_own_lane(hosts_, transport.data->rank())),
      within_host_(*transport.within_host),
      across_hosts_(lane_link_) {}

void TwoLevelRing::add_reduction(DType dtype, Op op, const std::byte* input, std::byte* output,
                                 size_t count, bool narrowed) {
  const size_t element_bytes = info(dtype).bytes, full = block_bytes_ / element_bytes;
  for (size_t first = 0; first < count; first += full) {
    const size_t length = std::min(full, count - first), bytes = length * element_bytes;
    const size_t offset = first * (narrowed ? sizeof(float) : element_bytes);
    if (waves_.empty() || waves_.back().bytes + bytes > block_bytes_) waves_.emplace_back();
    waves_.back().blocks.push_back(
        {dtype, op, input + offset, output + offset, length, narrowed ? output + offset : nullptr});
    waves_.back().bytes += bytes;
  }
}

void TwoLevelRing::narrow(Wave& wave) {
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

void TwoLevelRing::widen(Wave& wave) {
  const StandardFloatMode float_mode;
  for (const Block& block : wave.blocks) {
    if (!block.wide_output) continue;
    isa_.convert(block.dtype, block.output, DType::kFloat32, block.wide_output, block.count);
  }
  if (wave.narrow_copies) spare_copies_.push_back(std::move(wave.narrow_copies));
}

TwoLevelRing::Block TwoLevelRing::lane_of(const Block& block, int lane) const {
  const Range range = segment_of(block.count, lane, lanes_);
  const size_t offset = range.first * info(block.dtype).bytes;
  return {block.dtype, block.op, block.input + offset, block.output + offset, range.count};
}

void TwoLevelRing::fill_scatter(const Wave& wave) {
  if (local_size_ == 1) return;
  for (const Block& block : wave.blocks) {
    const Reduction how = Reduction::within_host(block.dtype, block.op, local_size_);
    for (int owner = 0; owner < lanes_; ++owner) {
      const Block lane = lane_of(block, owner);
      within_host_.add_scatter(how, owner, lane.input, lane.output, lane.count);
    }
  }
}

void TwoLevelRing::fill_cross(const Wave& wave) {
  if (local_rank_ >= lanes_) return;
  for (const Block& block : wave.blocks) {
    const Block lane = lane_of(block, local_rank_);
    const std::byte* hosts_total = local_size_ == 1 ? lane.input : lane.output;
    across_hosts_.add_reduction(Reduction::across(hosts_, block.dtype, block.op), hosts_total,
                                lane.output, lane.count);
  }
}

void TwoLevelRing::fill_gather(const Wave& wave) {
  if (local_size_ == 1) return;
  for (const Block& block : wave.blocks) {
    for (int owner = 0; owner < lanes_; ++owner) {
      const Block lane = lane_of(block, owner);
      within_host_.add_spread(owner, lane.output, lane.output, lane.count * info(lane.dtype).bytes);
    }
  }
}

// The ranks of a host share one ring for both, so this must not depend on timing.
bool TwoLevelRing::scatter_is_next() const {
  return scattered_ < std::min(waves_.size(), gathered_ + kWavesUnderWay);
}

bool TwoLevelRing::advance_within_host() {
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

bool TwoLevelRing::advance_across_hosts() {
  if (across_hosts_.done()) {
    if (crossed_ == scattered_) return false;
    fill_cross(waves_[crossed_]);
    across_hosts_.start();
  }
  const bool moved = across_hosts_.advance();
  if (across_hosts_.done()) ++crossed_;
  return moved;
}

bool TwoLevelRing::advance() {
  bool moved = advance_within_host();
  moved |= advance_across_hosts();
  if (gathered_ < waves_.size()) return moved;
  waves_.clear();
  scattered_ = crossed_ = gathered_ = 0;
  running_ = false;
  return true;
}

void TwoLevelRing::reduce_locally(DType dtype, Op op, const std::byte* const* inputs,
                                  std::byte* output, size_t count) {
  const StandardFloatMode float_mode;
  const size_t element_bytes = info(dtype).bytes, bytes = count * element_bytes;
  // Each host's total, then partial results, which can be twice as wide.
  scratch_.resize(std::max(scratch_.size(), (hosts_.count() + 2) * bytes));
  std::byte* partial = scratch_.data() + hosts_.count() * bytes;
  std::vector<const std::byte*> totals(hosts_.count());
  for (int owner = 0; owner < lanes_; ++owner) {
    const Range lane = segment_of(count, owner, lanes_);
    if (lane.count == 0) return;
    const size_t offset = lane.first * element_bytes;
    for (int host = 0; host < hosts_.count(); ++host) {
      const std::vector<int>& ranks = hosts_.ranks_on(host);
      const int size = static_cast<int>(ranks.size()), first = (owner + 1) % size;
      std::byte* total = scratch_.data() + host * bytes;
      totals[host] = size == 1 ? inputs[ranks[0]] + offset : total;
      if (size == 1) continue;
      const Reduction how = Reduction::within_host(dtype, op, size);
      for (int position = 0; position < size; ++position) {
        const std::byte* input = inputs[ranks[(first + position) % size]] + offset;
        how.apply(first, position, input, partial, total, lane.count);
      }
    }
    ringreduce::reduce_locally(Reduction::across(hosts_, dtype, op), totals.data(), hosts_.count(),
                               partial, output + offset, lane.count);
  }
}

}  // namespace ringreduce
