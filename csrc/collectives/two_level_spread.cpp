// The broadcast and allgather for several hosts, which bring each byte to each host once.
//
// A host's first rank is its *leader*. The data passes through three rings:
//
//   collect   within each host, all get what its own ranks give
//   cross     the leaders spread that over the network
//   deliver   within each host, the leader spreads what has come from the others
#include "collectives/collective.h"
#include "links/link_view.h"
#include "ring/ring.h"

namespace ringreduce {
namespace {

class TwoLevelSpread final : public Collective {
 public:
  explicit TwoLevelSpread(const Transport& transport)
      : hosts_(transport.hosts),
        rank_(transport.data->rank()),
        is_leader_(hosts_.local_rank(rank_) == 0),
        is_alone_(transport.within_host->size() == 1),
        leaders_(transport.data, is_leader_ ? hosts_.lane(0) : std::vector{rank_}),
        within_host_(*transport.within_host),
        across_hosts_(leaders_) {}

  void start(const Batch& batch) override {
    batch_ = &batch;
    begin(kCollect);
  }

  bool advance() override {
    const bool moved = ring().advance();
    if (!ring().done()) return moved;
    begin(static_cast<Phase>(phase_ + 1));
    return true;
  }

  bool done() const override { return phase_ == kDone; }

 private:
  enum Phase { kCollect, kCross, kDeliver, kDone };

  Ring& ring() { return phase_ == kCross ? across_hosts_ : within_host_; }

  void begin(Phase phase) {
    if ((phase_ = phase) == kDone) return;
    for (const OperationPtr& operation : *batch_) {
      for (size_t index = 0; index < operation->tensors.size(); ++index) {
        for (int origin = 0; origin < hosts_.size(); ++origin) add(*operation, index, origin);
      }
    }
    ring().start();
  }

  void add(const Operation& operation, size_t index, int origin) {
    const auto [output, bytes] = operation.contribution_of(origin, index);
    const std::byte* input = operation.tensors[index].input;
    const bool is_from_here = hosts_.host_of(origin) == hosts_.host_of(rank_);
    if (phase_ == kCollect && is_from_here && is_alone_) {
      if (input != output) std::copy_n(input, bytes, output);
    } else if (phase_ == kCollect && is_from_here) {
      within_host_.add_spread(hosts_.local_rank(origin), input, output, bytes);
    } else if (phase_ == kCross && is_leader_) {
      across_hosts_.add_spread(hosts_.host_of(origin), output, output, bytes);
    } else if (phase_ == kDeliver && !is_from_here && !is_alone_) {
      within_host_.add_spread(0, output, output, bytes);
    }
  }

  const Hosts& hosts_;
  const int rank_;
  const bool is_leader_, is_alone_;
  LinkView leaders_;
  Ring within_host_, across_hosts_;
  const Batch* batch_ = nullptr;
  Phase phase_ = kDone;
};

}  // namespace

std::unique_ptr<Collective> make_two_level_spread(const Transport& transport) {
  return std::make_unique<TwoLevelSpread>(transport);
}

}  // namespace ringreduce
