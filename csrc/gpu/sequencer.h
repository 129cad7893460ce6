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
  bool is_last;  // a rank has left
};

// Every method may be called from any thread.
class Sequencer {
 public:
  // Returns this rank's proposal for the set's next round.
  uint64_t open(int set_id);
  // `stamp` is the highest of all ranks' proposals.
  void close(uint64_t stamp, GpuRound round);
  // The set's open round will never end.
  void withdraw(int set_id);

  // Returns nothing after `limit`, or after wake().
  std::optional<GpuRound> take(Clock::duration limit);
  void wake();
  bool has_rounds();

  // Operations that will be in no round, because they failed to match.
  void drop(uint64_t token);
  std::vector<uint64_t> take_dropped();

 private:
  using Place = std::pair<uint64_t, int>;  // stamp and set id

  bool can_release() const;

  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t clock_ = 0;
  std::map<int, uint64_t> proposals_;  // by set id, for open rounds
  std::map<Place, GpuRound> closed_;
  std::vector<uint64_t> dropped_;
  bool woken_ = false;
};

}  // namespace ringreduce
