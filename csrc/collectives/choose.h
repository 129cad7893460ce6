// Picks the algorithm for a transfer from the arguments alone, so that all ranks pick the same.
#pragma once

#include "operations/operation.h"

namespace ringreduce {

enum class Algorithm { kFlatRing, kTwoLevelRing, kPairwise, kDirect };
constexpr int kAlgorithmCount = static_cast<int>(Algorithm::kDirect) + 1;

// Where the ranks and the data of a transfer lie.
struct Layout {
  enum Data { kOneTensor, kManyTensors, kSharedArrays };

  int ranks;
  int hosts = 1;
  bool cheap_hops = false;   // The ranks share memory, and each has a core.
  bool reads_peers = false;  // A rank can copy straight out of another's own memory.
  Data data = kOneTensor;
};

// A smaller block is not read from a peer, since the system call costs more than a second copy.
constexpr size_t kSmallestRead = 256 << 10;

// Is a rank's data so small that it should travel with the announcement, and need no transfer?
bool travels_as_payload(Kind kind, size_t bytes, const Layout& layout);

// `bytes` is the most that any one rank gives. For an alltoall no rank knows that, so it is 0.
Algorithm choose(Kind kind, size_t bytes, const Layout& layout);

}  // namespace ringreduce
