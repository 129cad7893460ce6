// The allreduce for a crowded host, where each step costs every rank a turn on a core.
//
// Each rank posts a chunk of its input on a bulletin, and then they reduce that together. So a
// chunk takes one step, however many ranks there are.
#include <deque>

#include "collectives/collective.h"
#include "collectives/posted_reduction.h"

namespace ringreduce {
namespace {

class Staged final : public Collective {
 public:
  explicit Staged(Bulletin& bulletin)
      : bulletin_(bulletin), reduction_(bulletin.size()), copies_(bulletin.size()) {}

  void start(const Batch& batch) override {
    for (const OperationPtr& operation : batch) {
      for (const Tensor& tensor : operation->tensors) left_.push_back({&tensor, operation->op});
    }
    post_chunk();
  }

  bool advance() override {
    const bool moved = bulletin_.advance();
    if (bulletin_.awaited() >= 0) return moved;
    for (int rank = 0; rank < bulletin_.size(); ++rank) {
      copies_[rank] = reinterpret_cast<const std::byte*>(bulletin_.note_of(rank).data());
    }
    reduction_.run(copies_, &bulletin_);
    running_ = !left_.empty();
    if (running_) post_chunk();
    return true;
  }

  bool done() const override { return !running_; }

 private:
  void post_chunk() {
    std::byte* note = bulletin_.begin_note();
    while (!left_.empty()) {
      const auto [tensor, op] = left_.front();
      const size_t each = info(tensor->dtype).bytes, used = reduction_.bytes();
      const size_t count = std::min(tensor->count - first_, (Bulletin::kMostData - used) / each);
      isa_.hand_over(tensor->input + first_ * each, note + used, count * each);
      reduction_.add({tensor->dtype, op, bulletin_.size(), true}, *tensor, {first_, count});
      if ((first_ += count) < tensor->count) break;
      left_.pop_front();
      first_ = 0;
    }
    bulletin_.post(reduction_.bytes());
    running_ = true;
  }

  Bulletin& bulletin_;
  const InstructionSet& isa_ = best_instruction_set();
  PostedReduction reduction_;
  std::vector<const std::byte*> copies_;
  std::deque<std::pair<const Tensor*, Op>> left_;
  size_t first_ = 0;  // This is the next element of the first tensor that is left.
  bool running_ = false;
};

}  // namespace

std::unique_ptr<Collective> make_staged(const Transport& transport) {
  return std::make_unique<Staged>(*transport.staging);
}

}  // namespace ringreduce
