// The reducescatter for hosts with equally many ranks, which sends each host's total of a share
// over the network once. The shares of the ranks with one local rank form a *lane*:
//
//   scatter   within each host, a reduction leaves each lane's total with that local rank
//   cross     the ranks of a lane reduce it over the network, and each keeps its own share
//
// The shares go in *waves*, so the network carries one while the hosts scatter the next.
#include "collectives/collective.h"
#include "links/link_view.h"
#include "ring/ring.h"

namespace ringreduce {
namespace {

constexpr size_t kWavesUnderWay = 2;

// A wave has at most this much of each rank's share. It has no effect on the order of additions,
// and it shrinks with more hosts so that their totals need little memory.
size_t slice_bytes_for(int hosts) { return size_t{std::clamp(128u / hosts, 1u, 16u)} * (32 << 10); }

class TwoLevelScatter final : public Collective {
 public:
  explicit TwoLevelScatter(const Transport& transport)
      : hosts_(transport.hosts),
        local_rank_(transport.within_host->rank()),
        slice_bytes_(slice_bytes_for(hosts_.count())),
        lane_(transport.data, hosts_.lane(local_rank_)),
        within_host_(*transport.within_host),
        across_hosts_(lane_),
        totals_(new std::byte[kWavesUnderWay * hosts_.count() * slice_bytes_]) {}

  void start(const Batch& batch) override {
    for (const OperationPtr& operation : batch) {
      for (size_t index = 0; index < operation->tensors.size(); ++index) add(*operation, index);
    }
    running_ = true;
  }

  bool advance() override {
    const size_t most = std::min(waves_.size(), crossed_ + kWavesUnderWay);
    bool moved = run(within_host_, scattered_, most, &TwoLevelScatter::fill_scatter);
    moved |= run(across_hosts_, crossed_, scattered_, &TwoLevelScatter::fill_cross);
    if (crossed_ < waves_.size()) return moved;
    waves_.clear();
    scattered_ = crossed_ = 0;
    running_ = false;
    return true;
  }

  bool done() const override { return !running_; }

 private:
  // The same bytes of every rank's share of one tensor. Some shares may end sooner.
  struct Slice {
    const Tensor& tensor;
    const ResultRows& rows;
    Op op;
    Range bytes;
    size_t in_totals;
  };
  using Wave = std::vector<Slice>;

  void add(const Operation& operation, size_t index) {
    const ResultRows& rows = operation.rows[index];
    const size_t longest = segment_of(rows.in_input, 0, hosts_.size()).count * rows.bytes_each;
    for (size_t first = 0; first < longest; first += slice_bytes_) {
      const size_t bytes = std::min(slice_bytes_, longest - first);
      const Slice* last = waves_.empty() ? nullptr : &waves_.back().back();
      size_t used = last ? last->in_totals + last->bytes.count : slice_bytes_;
      if (used + bytes > slice_bytes_) {
        waves_.emplace_back();
        used = 0;
      }
      waves_.back().push_back({operation.tensors[index], rows, operation.op, {first, bytes}, used});
    }
  }

  // Returns where the owner's part of a slice starts in the input, and its number of elements.
  std::pair<const std::byte*, size_t> part_of(const Slice& slice, int owner) const {
    const Range share = segment_of(slice.rows.in_input, owner, hosts_.size());
    const size_t length = share.count * slice.rows.bytes_each;
    const size_t first = std::min(slice.bytes.first, length);
    return {slice.tensor.input + share.first * slice.rows.bytes_each + first,
            std::min(slice.bytes.count, length - first) / info(slice.tensor.dtype).bytes};
  }

  std::byte* total_for(int host, size_t wave, const Slice& slice) const {
    const size_t slot = wave % kWavesUnderWay * hosts_.count() + host;
    return totals_.get() + slot * slice_bytes_ + slice.in_totals;
  }

  void fill_scatter(size_t wave, const Slice& slice) {
    const auto how = Reduction::within_host(slice.tensor.dtype, slice.op, hosts_.fewest_ranks());
    for (int owner = 0; owner < hosts_.size(); ++owner) {
      const auto [input, count] = part_of(slice, owner);
      std::byte* total = total_for(hosts_.host_of(owner), wave, slice);
      within_host_.add_scatter(how, hosts_.local_rank(owner), input, total, count);
    }
  }

  void fill_cross(size_t wave, const Slice& slice) {
    const auto how = Reduction::across(hosts_, slice.tensor.dtype, slice.op);
    for (int host = 0; host < hosts_.count(); ++host) {
      const size_t count = part_of(slice, hosts_.ranks_on(host)[local_rank_]).second;
      const bool is_own = host == lane_.rank() && count > 0;
      std::byte* output = is_own ? slice.rows.start_of(0) + slice.bytes.first : nullptr;
      across_hosts_.add_scatter(how, host, total_for(host, wave, slice), output, count);
    }
  }

  // Advances a ring through the waves before `end`, and counts in `wave` those that it has ended.
  bool run(Ring& ring, size_t& wave, size_t end,
           void (TwoLevelScatter::*fill)(size_t, const Slice&)) {
    if (wave == end) return false;
    if (ring.done()) {
      for (const Slice& slice : waves_[wave]) (this->*fill)(wave, slice);
      ring.start();
    }
    const bool moved = ring.advance();
    if (ring.done()) ++wave;
    return moved;
  }

  const Hosts& hosts_;
  const int local_rank_;
  const size_t slice_bytes_;
  LinkView lane_;  // Unlike the link across hosts, this one holds back a rank that only sends.
  Ring within_host_, across_hosts_;
  std::unique_ptr<std::byte[]> totals_;
  std::vector<Wave> waves_;
  size_t scattered_ = 0, crossed_ = 0;  // These count waves.
  bool running_ = false;
};

}  // namespace

std::unique_ptr<Collective> make_two_level_scatter(const Transport& transport) {
  return std::make_unique<TwoLevelScatter>(transport);
}

}  // namespace ringreduce
