// Matches and runs the collective operations of one set of ranks.
//
// Ranks talk in *rounds*: each tells all the others what it has submitted since the last one. Any
// rank with something to say starts a round, and no rank is in charge. Nothing in a round or a
// transfer blocks, so whichever thread is waiting *drives* the engine, and a background thread
// drives it when none is.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "collectives/exchange.h"
#include "engine/backoff.h"
#include "engine/executor.h"

namespace ringreduce {

// What is holding an operation up.
struct Holdup {
  std::vector<int> missing_ranks;  // that have not made this call
  int silent_rank = -1;            // whose part of the open round has not arrived
  double silent_seconds = 0;       // how long that round has been open
  bool matched = false;
  uint64_t transfer_steps = 0;  // rises while data moves
};

// Every method may be called from any thread.
class Engine {
 public:
  Engine(Transport transport, bool crowded);
  ~Engine();

  int size() const { return transport_.control->size(); }

  // Queues an operation. Follow with wait() or, to leave it to the background thread, kick().
  // A Kind::kLeave ends the engine on all ranks: what has not matched by then fails as kRankLost.
  void submit(OperationPtr operation);
  void kick();

  // Returns false if the operation is still pending after `limit`.
  bool wait(const Operation& operation, Clock::duration limit);

  Holdup holdup(const Operation& operation);
  // Starts a round, which a busy rank answers and a frozen one does not.
  void probe();

  // Fails all present and future operations, and leaves their memory alone from now on.
  void abandon(const std::string& reason);

 private:
  template <class Condition>
  void drive_until(Condition finished, Clock::time_point deadline);
  bool try_advance();
  bool advance();
  bool take_submissions();
  void start_round();
  void finish_round();
  void on_match(const OperationPtr& operation, const std::vector<Call>& calls);
  void finish(Operation& operation, Status status);
  void settle_after_end();
  void fail_all(const std::string& reason);
  void run_in_background();

  Transport transport_;
  const Patience patience_;

  // Held by the thread that drives.
  std::mutex driver_mutex_;
  Exchange exchange_;
  Matcher matcher_;
  Executor executor_;
  std::vector<OperationPtr> announced_;  // in the open round
  std::vector<OperationPtr> leaving_;
  std::string message_;
  std::vector<std::string_view> messages_;  // of the last round, by rank
  std::vector<int> lost_ranks_;
  std::string failure_;
  bool probe_wanted_ = false;
  Clock::time_point round_noticed_;  // when holdup() first saw the open round
  bool round_is_new_ = false;

  // Never held for long, so that submitting does not wait for a transfer.
  std::mutex inbox_mutex_;
  std::vector<OperationPtr> inbox_;
  uint64_t unnamed_count_ = 0;
  std::condition_variable kicked_;
  bool kick_pending_ = false;

  std::atomic<bool> inbox_filled_{false};
  std::atomic<bool> stopping_{false};
  std::atomic<size_t> pending_count_{0};
  std::atomic<int> waiter_count_{0};
  std::thread background_;
};

}  // namespace ringreduce
