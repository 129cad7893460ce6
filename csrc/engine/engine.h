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

#include "engine/courier.h"
#include "engine/executor.h"
#include "engine/matcher.h"
#include "engine/posts.h"
#include "engine/rounds.h"
#include "gpu/gpu_queue.h"
#include "operations/timeline.h"
#include "process/backoff.h"

namespace ringreduce {

// What is holding an operation up.
struct Holdup {
  std::vector<int> missing_ranks;    // These have not made the call.
  std::vector<OpenCall> open_calls;  // The first few of them wait in these instead.
  int silent_rank = -1;              // Its message in the open round has not arrived.
  bool silent_rank_relays = false;   // That rank may itself be waiting for another.
  double silent_seconds = 0;         // The round has been open for this long.
  uint64_t stall_reports = 0;        // This counts the stall warnings of all ranks.
  std::vector<int> lagging_ranks;    // It has matched, but their GPUs have not reached it.
  std::vector<int> ranks_that_left;  // These ended the rounds. Others may have left since.
};

struct EngineOptions {
  bool crowded = false;  // The host has more ranks than cores.
  std::shared_ptr<Timeline> timeline = std::make_shared<Timeline>();
  bool carries_timeline = false;  // Only the engine that has all of the job's ranks does.
  std::shared_ptr<Sequencer> sequencer = std::make_shared<Sequencer>();
  int set_id = 0;  // It is equal on all ranks, and unique among the sequencer's engines.
};

// Every method may be called from any thread.
class Engine final : private Matcher::Listener {
 public:
  Engine(Transport transport, EngineOptions options);
  ~Engine();

  int size() const { return transport_.data->size(); }
  size_t pending_count() const { return pending_count_; }

  // Queues an operation. Unless it is `left_running`, the caller must wait() for it next.
  // A Kind::kLeave ends the engine on all ranks: what has not matched by then fails as kRankLost.
  // Only sends and receives go on, between the ranks that are still there.
  void submit(OperationPtr operation, bool left_running);

  // Returns false if the operation is still pending after `limit`.
  bool wait(const Operation& operation, Clock::duration limit);
  // Does what can be done at once.
  void poll() { try_advance(true); }

  void post(std::string text);
  // Waits for the next round's posts, and returns none after `limit` or once the engine has ended.
  std::vector<Post> listen(Clock::duration limit);
  // This is true once a rank has left or the engine has failed.
  bool has_ended() const { return ended_; }

  // A number that changes when something happens that brings the operation closer to its end.
  uint64_t progress(const Operation& operation);
  Holdup holdup(const Operation& operation);
  // Starts a round, which a busy rank answers and a frozen one does not. With `reporting`, the
  // others learn that this rank has told the user of a stall.
  void probe(bool reporting);

  // Lets the operation go on with copies of its tensors. Returns false if it is too late for that.
  bool detach(Operation& operation);

  // Returns the GPU operation that matched last, or null.
  OperationPtr latest_on_gpu();
  // Tells the engine how far this rank's GPU has come, for the timeline and for holdup().
  void on_gpu_start(const Operation& operation) { gpu_queue_.set_reached(operation.gpu_number); }
  void on_gpu_end(const Operation& operation) { options_.timeline->on_finish(operation); }
  // The next round reports the failure to all ranks. gpu_failures() lists those that have reported.
  void on_gpu_failure() { gpu_queue_.set_failed(); }
  std::vector<int> gpu_failures();

  // Fails all present and future operations, and leaves their memory alone from now on.
  void abandon(const std::string& reason);

 private:
  template <class Condition>
  void drive_until(Condition finished, Clock::time_point deadline, bool in_background);
  void kick();
  void run_in_background();
  bool try_advance(bool take_inbox);
  bool advance(bool take_inbox);
  bool advance_courier();
  void empty_inbox();
  bool has_news() const;
  void start_round();
  void finish_round();
  void on_match(const OperationPtr& own, const std::vector<Announcement>& calls) override;
  void on_join_end(Operation& join) override { finish(join, Status::kDone); }
  void execute(const OperationPtr& operation, const std::vector<Announcement>& calls);
  void finish(Operation& operation, Status status);
  void settle_after_end();
  void fail_all(const std::string& reason);

  Transport transport_;
  const EngineOptions options_;
  const Patience callers_patience_, background_patience_;

  // The thread that drives holds this mutex, which guards the members in this block.
  std::mutex driver_mutex_;
  const std::unique_ptr<Rounds> rounds_;
  Matcher matcher_;
  Executor executor_;
  Courier courier_;
  GpuQueue gpu_queue_;
  Posts posts_;
  std::vector<OperationPtr> unannounced_;
  std::vector<OperationPtr> leaving_;
  std::string message_;
  std::vector<std::string_view> messages_;  // These are the last round's, by rank.
  std::vector<int> lost_ranks_;
  std::string failure_;
  bool has_left_ = false;
  bool probe_wanted_ = false;
  bool reporting_stall_ = false;
  uint64_t stall_reports_ = 0;
  uint64_t matches_ = 0, looks_ = 0;
  Clock::time_point round_noticed_;  // progress() first saw the open round at this time.
  bool round_is_new_ = false;

  // This mutex is never held for long, so that submitting does not wait for a transfer.
  std::mutex inbox_mutex_;
  std::vector<OperationPtr> inbox_;
  std::condition_variable kicked_;
  bool kick_pending_ = false;

  std::atomic<bool> inbox_filled_{false};
  // When the background thread should announce the inbox, if no caller has by then.
  std::atomic<Clock::time_point> inbox_due_{Clock::time_point::max()};
  std::atomic<bool> ended_{false};
  std::atomic<bool> stopping_{false};
  std::atomic<size_t> pending_count_{0};
  std::atomic<int> waiter_count_{0};
  std::thread background_;
};

}  // namespace ringreduce
