// Puts the GPU operations of all of a process's engines into one order, on which any two ranks
// agree. NCCL can deadlock otherwise.
//
// Each rank proposes a stamp for a round, later than any it has seen, and the round takes the
// highest. Rounds are released in order of stamp, once no open round can still get a lower one.
// This is Skeen's algorithm, and costs no message of its own.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "operations/operation.h"
#include "process/clock.h"

namespace ringreduce {

// The GPU operations that matched in one round of one process set.
struct GpuRound {
  int set_id;
  std::vector<OperationPtr> operations;
  bool is_last;  // A rank has left, so the set has no more rounds.
};

// Every method may be called from any thread.
class Sequencer {
 public:
  // Returns this rank's proposal for the set's next round.
  uint64_t open(int set_id);
  // `stamp` is the highest of all ranks' proposals.
  void close(uint64_t stamp, GpuRound round);
  // Call this if the set's open round will never end.
  void withdraw(int set_id);

  // Waits for the next round to be released. Returns nothing after `limit`, or after wake().
  std::optional<GpuRound> take(Clock::duration limit);
  void wake();
  bool has_rounds();

  // Notes that an operation failed to match and will be in no round, so that Python can free it.
  void drop(uint64_t token);
  std::vector<uint64_t> take_dropped();

 private:
  using Place = std::pair<uint64_t, int>;  // These are a stamp and a set id.

  bool can_release() const;

  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t clock_ = 0;
  std::map<int, uint64_t> proposals_;  // Each open round has one, under its set id.
  std::map<Place, GpuRound> closed_;
  std::vector<uint64_t> dropped_;
  bool woken_ = false;
};

}  // namespace ringreduce
