// Moves the data of matched operations in host memory, in the order in which they matched.
#pragma once

#include <deque>
#include <functional>

#include "collectives/direct.h"
#include "collectives/pairwise.h"
#include "collectives/two_level_ring.h"
#include "engine/matcher.h"

namespace ringreduce {

// Sets the offsets of a matched operation's Rows.
void count_result_rows(Operation& operation, const std::vector<Call>& calls, int rank);

class Executor {
 public:
  using Listener = std::function<void(Operation&)>;

  Executor(const Transport& transport, bool crowded, Listener on_done);

  // Should this rank send the operation's data along with its announcement?
  bool wants_payload(const Operation& operation) const;

  // The calls' signatures must be equal. If they brought their payloads, it is done on return.
  void add(const OperationPtr& operation, const std::vector<Call>& calls);
  // Keeps what was added so far from fusing with what follows. Ranks see rounds end at different
  // times, and must still build the same batches.
  void end_round() { batch_open_ = false; }

  // Does a bounded amount of work without blocking, and says whether there was any.
  bool advance();
  bool idle() const { return batches_.empty(); }
  bool holds(const Operation& operation) const;
  uint64_t steps() const { return steps_; }

  // Returns the unfinished operations. The executor must not be advanced afterwards.
  std::vector<OperationPtr> take_unfinished();

 private:
  struct Batch {
    std::vector<OperationPtr> operations;
    size_t bytes = 0;
    bool direct = false;
  };

  Reduction reduction(const Operation& operation, const Tensor& tensor) const;
  bool try_finish_from_payloads(Operation& operation, const std::vector<Call>& calls);
  void enqueue(OperationPtr operation, bool direct);
  void add_to_ring(const Operation& operation);
  void add_scatter_to_ring(const Operation& operation, size_t index);
  bool goes_pairwise(const Operation& operation) const;
  void start(const Batch& batch);
  void start_direct(const Batch& batch);
  bool transferring() const;
  bool advance_transfer();

  const int rank_, size_;
  const bool shared_memory_;
  const size_t largest_payload_;
  Listener on_done_;
  const Hosts& hosts_;
  LinkView host_by_host_;  // in this order a ring crosses the network least
  Ring ring_;
  std::optional<TwoLevelRing> two_level_ring_;
  Pairwise pairwise_;
  Direct direct_;
  std::deque<Batch> batches_;
  bool batch_open_ = false;
  uint64_t steps_ = 0;
  std::vector<const std::byte*> payloads_;
  std::vector<std::byte> scratch_;
};

}  // namespace ringreduce
