// An engine's matched GPU operations, on their way to the sequencer. Python moves their data.
#pragma once

#include "gpu/sequencer.h"
#include "operations/wire.h"

namespace ringreduce {

// Unless a method says otherwise, only the thread that drives the engine may call it.
class GpuQueue {
 public:
  GpuQueue(std::shared_ptr<Sequencer> sequencer, int set_id, int size)
      : sequencer_(std::move(sequencer)), set_id_(set_id), reached_by_rank_(size) {}
  ~GpuQueue() { abandon(); }

  // Does the round that announces `news` need a stamp (see sequencer.h)? It does not until this
  // rank has announced a GPU operation or joined, since none can match before that.
  bool needs_stamp(const std::vector<OperationPtr>& news, bool joining) {
    for (const OperationPtr& operation : news) {
      joining |= operation->kind == Kind::kJoin;
      announced_ |= operation->on_gpu;
    }
    return announced_ || joining || in_use();
  }
  void write_stamp(std::string& message);
  void read_stamp(int rank, Reader& message);

  void add(const OperationPtr& operation);
  void drop(const Operation& operation) { sequencer_->drop(operation.gpu_token); }
  void end_round(bool is_last);
  void abandon();

  const OperationPtr& latest() const { return latest_; }
  // The ranks whose GPUs had not reached the operation, as of the last round.
  std::vector<int> lagging_ranks(const Operation& operation) const;

  // The ranks that had reported a GPU failure, as of the last round.
  const std::vector<int>& failed_ranks() const { return failed_ranks_; }

  // These may be called from any thread.
  void set_failed() { failed_ = true; }
  bool any_failed() const { return any_failed_; }
  bool in_use() const { return matched_.load(std::memory_order_relaxed) > 0; }
  void set_reached(uint64_t gpu_number) { reached_ = gpu_number; }

 private:
  const std::shared_ptr<Sequencer> sequencer_;
  const int set_id_;
  bool announced_ = false;
  bool round_open_ = false;
  uint64_t stamp_ = 0;
  std::vector<OperationPtr> operations_;  // These matched in the round that is ending.
  OperationPtr latest_;
  std::atomic<uint64_t> matched_{0}, reached_{0};
  std::vector<uint64_t> reached_by_rank_;
  std::atomic<bool> failed_{false}, any_failed_{false};
  std::vector<int> failed_ranks_;
};

}  // namespace ringreduce
