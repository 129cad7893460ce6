#include "collectives/choose.h"

namespace ringreduce {

bool travels_as_payload(Kind kind, size_t bytes, const Layout& layout) {
  // These send different data to each rank, and a payload goes to all.
  if (kind == Kind::kReducescatter || kind == Kind::kAlltoall) return false;
  // The ring's hops cost more when they cross a network or wait for a core.
  const size_t to_each = layout.cheap_hops ? 2 << 10 : 8 << 10, to_all = 64 << 10;
  return layout.ranks > 1 && bytes <= to_each && bytes * (layout.ranks - 1) <= to_all;
}

Algorithm choose(Kind kind, size_t bytes, const Layout& layout) {
  if (kind == Kind::kAlltoall) return Algorithm::kPairwise;
  if (kind == Kind::kAllreduce && layout.data == Layout::kSharedArrays) return Algorithm::kDirect;
  if (kind == Kind::kAllreduce && layout.hosts > 1) return Algorithm::kTwoLevelRing;
  // The ring copies twice, which is quicker only if cores share a cache, and else twice as slow.
  const bool copies_once =
      layout.reads_peers && layout.data == Layout::kOneTensor && bytes >= kSmallestRead;
  return copies_once && !reduces(kind) ? Algorithm::kPairwise : Algorithm::kFlatRing;
}

}  // namespace ringreduce
