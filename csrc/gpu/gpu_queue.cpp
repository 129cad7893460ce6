#include "gpu/gpu_queue.h"

#include <algorithm>
#include <utility>

namespace ringreduce {

void GpuQueue::write_stamp(std::string& message) {
  round_open_ = true;
  put_number(message, sequencer_->open(set_id_));
  put_number(message, reached_);
  put_number(message, failed_);
}

void GpuQueue::read_stamp(int rank, Reader& message) {
  stamp_ = std::max(stamp_, message.number());
  reached_by_rank_[rank] = message.number();
  if (message.number() && std::count(failed_ranks_.begin(), failed_ranks_.end(), rank) == 0) {
    failed_ranks_.push_back(rank);
    any_failed_ = true;
  }
}

void GpuQueue::add(const OperationPtr& operation) {
  operation->gpu_number = ++matched_;
  operations_.push_back(latest_ = operation);
}

void GpuQueue::end_round(bool is_last) {
  if (!std::exchange(round_open_, false)) return;
  sequencer_->close(stamp_, {set_id_, std::exchange(operations_, {}), is_last && in_use()});
}

void GpuQueue::abandon() {
  if (std::exchange(round_open_, false)) sequencer_->withdraw(set_id_);
}

std::vector<int> GpuQueue::lagging_ranks(const Operation& operation) const {
  std::vector<int> lagging;
  for (size_t rank = 0; rank < reached_by_rank_.size(); ++rank) {
    if (reached_by_rank_[rank] < operation.gpu_number) lagging.push_back(static_cast<int>(rank));
  }
  return lagging;
}

}  // namespace ringreduce
