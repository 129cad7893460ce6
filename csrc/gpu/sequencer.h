// Puts the GPU operations of all of a process's engines into one order, on which any two ranks
// agree. NCCL can deadlock otherwise.
//
// Each rank proposes a stamp for a round, later than any it has seen, and the round takes the
// highest. Rounds are released in order of stamp, once no open round can still get a lower one.
// This is Skeen's algorithm, and costs no message of its own.
//
// Launching a released round is a *turn*, and turns never overlap. The NCCL thread has most of
// them. A caller that waits for its operation can claim the turn, which saves waking that thread.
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

  // Waits for the next round that nobody has claimed, and begins its turn. Returns nothing after
  // `limit`, or after wake().
  std::optional<GpuRound> take(Clock::duration limit);
  void end_turn();
  // This also ends any claim, since whoever calls it is waiting for some round.
  void wake();
  bool has_rounds();

  // Keeps take() from a round that has only this operation. It ends any earlier claim, and a token
  // of 0 claims nothing.
  void claim(uint64_t token);
  bool is_turn_of(uint64_t token);
  bool try_begin_turn(uint64_t token);
  // No caller gets a turn after this. Returns whether one is in the middle of its turn.
  bool halt();

  // Notes that an operation failed to match and will be in no round, so that Python can free it.
  void drop(uint64_t token);
  std::vector<uint64_t> take_dropped();

 private:
  using Place = std::pair<uint64_t, int>;  // These are a stamp and a set id.
  enum class Turn { kNobody, kThread, kCaller };

  bool can_release() const;
  bool is_next_claimed() const;
  bool can_take() const { return can_release() && !is_next_claimed(); }
  bool can_begin(uint64_t token) const;
  void notify_taker(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t clock_ = 0;
  std::map<int, uint64_t> proposals_;  // Each open round has one, under its set id.
  std::map<Place, GpuRound> closed_;
  std::vector<uint64_t> dropped_;
  uint64_t claimed_ = 0;
  Turn turn_ = Turn::kNobody;
  bool woken_ = false, halted_ = false;
};

}  // namespace ringreduce
