#include "collectives/choose.h"

#include <algorithm>
#include <cmath>

#include "links/bulletin.h"

namespace ringreduce {
namespace {

// Python converts a larger tensor to 16 bits only while it travels, which a payload cannot do.
constexpr size_t kLargestOverNetwork = 8 << 10;
// Beyond this for each host, many hosts that send to one at once would overflow a switch's buffers.
constexpr size_t kLargestStep = 64 << 10;

// On a crowded host, a step lasts until every rank has had a core, and all copy on the same cores.
Costs costs_within_host(const Layout& layout) {
  const double sharers = layout.crowded ? layout.ranks / 2.0 : 1;
  return {layout.crowded ? 2e-6 * sharers : 0.3e-6, 0, 0.05e-9 * sharers};
}

double cost_of_ring(double ranks, double bytes, const Costs& costs) {
  return 2 * (ranks - 1) * (costs.step + costs.message + bytes / ranks * costs.byte);
}

}  // namespace

double cost_of_round(size_t bytes, const Layout& layout, const Costs& network) {
  if (layout.shared_memory) {
    const Costs costs = costs_within_host(layout);
    const double reads = shares_work(bytes, layout.ranks) ? 2 : layout.ranks;
    return costs.step + (1 + reads) * bytes * costs.byte;
  }
  double seconds = (layout.ranks - 1.0) * bytes * network.byte;
  for (int known = 1; known < layout.ranks; known *= 8) {
    seconds += network.step + std::min(7, (layout.ranks - 1) / known) * network.message;
  }
  return seconds;
}

double cost_of(Algorithm algorithm, size_t bytes, const Layout& layout, const Costs& network) {
  const Costs local = costs_within_host(layout);
  if (algorithm == Algorithm::kStaged) {
    return std::ceil(1.0 * bytes / Bulletin::kMostData) * local.step + 3 * bytes * local.byte;
  }
  if (layout.hosts == 1) {
    return cost_of_ring(layout.ranks, bytes, layout.shared_memory ? local : network);
  }
  const double hosts = layout.hosts, within = cost_of_ring(layout.ranks / hosts, bytes, local);
  if (algorithm == Algorithm::kTwoLevelRing) return within + cost_of_ring(hosts, bytes, network);
  return within + 2 * network.step + cost_of_ring(hosts, bytes, {0, network.message, network.byte});
}

bool travels_as_payload(Kind kind, size_t bytes, const Layout& layout) {
  if (layout.ranks == 1) return false;
  if (bytes > (layout.shared_memory ? Bulletin::kMostData : kLargestOverNetwork)) return false;
  // A payload goes to all, and only in shared memory do they skip what is not meant for them.
  if (!layout.shared_memory && (kind == Kind::kReducescatter || kind == Kind::kAlltoall)) {
    return false;
  }
  // An alltoall's payload includes the rank's own block, which a transfer would not copy twice.
  const bool is_never_slower = kind == Kind::kBroadcast || kind == Kind::kAllgather;
  if (layout.shared_memory && (is_never_slower || bytes <= 1024)) return true;
  if (kind == Kind::kAlltoall) return layout.crowded || bytes <= kLargestStep / 4;
  const double transfer = cost_of(choose(Kind::kAllreduce, bytes, layout), bytes, layout);
  return cost_of_round(bytes, layout) <= cost_of_round(0, layout) + transfer;
}

double cost_of_allreduce(size_t bytes, const Layout& layout, const Costs& network) {
  if (travels_as_payload(Kind::kAllreduce, bytes, layout))
    return cost_of_round(bytes, layout, network);
  const Algorithm algorithm = choose(Kind::kAllreduce, bytes, layout);
  return cost_of_round(0, layout, network) + cost_of(algorithm, bytes, layout, network);
}

bool shares_work(size_t bytes, int ranks) { return ranks > 2 && (bytes + 64) * ranks >= 8 << 10; }

Algorithm choose(Kind kind, size_t bytes, const Layout& layout) {
  const auto cheaper = [&](Algorithm usual, Algorithm other) {
    return cost_of(other, bytes, layout) < cost_of(usual, bytes, layout) ? other : usual;
  };
  if (kind == Kind::kAlltoall) return Algorithm::kPairwise;
  if (kind == Kind::kAllreduce) {
    if (layout.data == Layout::kSharedArrays) return Algorithm::kDirect;
    if (layout.shared_memory) return cheaper(Algorithm::kFlatRing, Algorithm::kStaged);
    if (layout.hosts == 1) return Algorithm::kFlatRing;
    if (layout.hosts == 2 || bytes > kLargestStep * layout.hosts) return Algorithm::kTwoLevelRing;
    return cheaper(Algorithm::kTwoLevelRing, Algorithm::kTwoLevelSteps);
  }
  const bool has_two_levels = 1 < layout.hosts && layout.hosts < layout.ranks;
  if (kind == Kind::kReducescatter && has_two_levels && layout.equal_hosts) {
    return Algorithm::kTwoLevelScatter;
  }
  if (kind != Kind::kBroadcast && kind != Kind::kAllgather) return Algorithm::kFlatRing;
  if (has_two_levels) return Algorithm::kTwoLevelSpread;
  // In a broadcast's ring the root does the first copy, for which it would otherwise be idle.
  const bool has_idle_core = kind == Kind::kBroadcast && layout.smallest_read > kSmallestRead;
  const bool copies_once =
      layout.data == Layout::kOneTensor && bytes >= layout.smallest_read && !has_idle_core;
  return copies_once ? Algorithm::kPairwise : Algorithm::kFlatRing;
}

}  // namespace ringreduce
