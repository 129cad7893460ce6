// Picks the algorithm for a transfer from the arguments alone, so that all ranks pick the same.
#pragma once

#include "operations/operation.h"

namespace ringreduce {

enum class Algorithm {
  kFlatRing,
  kStaged,
  kPairwise,
  kDirect,
  kAdasum,
  kTwoLevelRing,
  kTwoLevelSteps,
  kTwoLevelScatter,
  kTwoLevelSpread,
};
constexpr int kAlgorithmCount = static_cast<int>(Algorithm::kTwoLevelSpread) + 1;

constexpr size_t kNoReads = SIZE_MAX;

// Where the ranks and the data of a transfer lie.
struct Layout {
  enum Data { kOneTensor, kManyTensors, kSharedArrays };

  int ranks;
  int hosts = 1;
  bool shared_memory = false;
  bool crowded = false;  // The ranks share memory, and outnumber the cores.
  size_t smallest_read =
      kNoReads;  // From this size, a rank copies straight out of another's memory.
  Data data = kOneTensor;
  bool equal_hosts = true;  // All hosts have the same number of ranks.
};

// What moving data costs, in seconds.
struct Costs {
  double step;     // from sending a message until it has been received
  double message;  // of the sender's own time
  double byte;
};

// These are those of TCP on 10 Gbit/s.
constexpr Costs kUsualNetwork{25e-6, 3e-6, 0.8e-9};

// A smaller block is not read from a peer, since the system call costs more than a second copy.
constexpr size_t kSmallestRead = 128 << 10;
// Where handing data over is quick, the second copy matters only for blocks that miss the cache.
constexpr size_t kSmallestReadIfQuick = 16 << 20;

// Estimates the seconds that a round of the engine takes, with this payload from each rank.
double cost_of_round(size_t bytes, const Layout& layout, const Costs& network = kUsualNetwork);
// Estimates the seconds that an algorithm takes for an allreduce, after its round.
double cost_of(Algorithm algorithm, size_t bytes, const Layout& layout,
               const Costs& network = kUsualNetwork);

// Estimates the seconds of a whole allreduce, in the way that is chosen for it.
double cost_of_allreduce(size_t bytes, const Layout& layout, const Costs& network);

// Is a rank's data so small that it should travel with the announcement, and need no transfer?
bool travels_as_payload(Kind kind, size_t bytes, const Layout& layout);
// Should ranks that share memory also share the work of adding up such payloads?
bool shares_work(size_t bytes, int ranks);

// `bytes` is the most that any one rank gives. For an alltoall no rank knows that, so it is 0.
Algorithm choose(Kind kind, size_t bytes, const Layout& layout);

}  // namespace ringreduce
