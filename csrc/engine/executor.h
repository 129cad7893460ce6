// Queues matched operations on host memory, fuses them into batches, and hands each batch to the
// algorithm that is chosen for it. They end in the order in which they matched.
#pragma once

#include <deque>
#include <functional>

#include "collectives/choose.h"
#include "collectives/collective.h"
#include "collectives/payloads.h"

namespace ringreduce {

// Sets the offsets of a matched operation's ResultRows.
void count_result_rows(Operation& operation, const std::vector<Announcement>& calls, int rank);

// Returns the `bad_split` of a matched alltoall, which is empty if all ranks get what they expect.
std::vector<size_t> find_bad_split(const std::vector<Announcement>& calls);

class Executor {
 public:
  using Listener = std::function<void(Operation&)>;

  Executor(const Transport& transport, bool crowded, Listener on_done);

  // Should this rank send the operation's data along with its announcement?
  bool wants_payload(const Operation& operation) const;

  // The calls' signatures must be equal. With payloads, the operation is done when this returns.
  void add(const OperationPtr& operation, const std::vector<Announcement>& calls);
  // Keeps what was added so far from fusing with what follows. Ranks see rounds end at different
  // times, and must still build the same batches.
  void end_round() {
    batch_open_ = false;
    payloads_.end_round();
  }

  // Does a bounded amount of work without blocking, and says whether there was any.
  bool advance();
  bool idle() const { return queue_.empty(); }
  bool holds(const Operation& operation) const;
  uint64_t steps() const { return steps_; }

  // Returns the unfinished operations. The executor must not be advanced afterwards.
  std::vector<OperationPtr> take_unfinished();

 private:
  struct Queued {
    Batch batch;
    size_t bytes = 0;
    bool in_shared_arrays = false;
  };

  void enqueue(OperationPtr operation, bool in_shared_arrays);
  Collective& collective_for(const Queued& queued);

  const Transport& transport_;
  const Layout layout_;
  Listener on_done_;
  Payloads payloads_;
  std::unique_ptr<Collective> collectives_[kAlgorithmCount];  // Each is made on first use.
  Collective* running_ = nullptr;
  std::deque<Queued> queue_;
  bool batch_open_ = false;
  uint64_t steps_ = 0;
};

}  // namespace ringreduce
