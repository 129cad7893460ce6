// The allreduce of arrays that every rank has mapped, which needs no packets for the data.
//
// Rank s reduces segment s where it lies, in the ring's order and with its kernels, and writes the
// result to every rank's array. There is a barrier before and after. In the first, a rank whose
// call was interrupted says that its array is no longer there, and then all decline the batch.
#include "collectives/collective.h"
#include "ring/reduction.h"

namespace ringreduce {
namespace {

// The partial result stays in cache while each rank's input is folded in.
constexpr size_t kChunkBytes = 256 << 10;

class Direct final : public Collective {
 public:
  explicit Direct(Link& link) : link_(link) {}

  void start(const Batch& batch) override;
  bool advance() override;
  bool done() const override { return phase_ == Phase::kDone; }
  bool declined() const override { return !all_able_; }

 private:
  enum class Phase { kGreeting, kReducing, kParting, kDone };

  struct Piece {
    Reduction reduction;
    std::byte* first;  // The rest of this rank's segment starts here in rank 0's array.
    size_t stride, count;
  };

  void enter(Phase phase);
  bool advance_barrier();
  bool barrier_passed() const { return std::min(told_, heard_) == link_.size() - 1; }
  void reduce_chunk(Piece& piece);

  Link& link_;
  const InstructionSet& isa_ = best_instruction_set();
  std::vector<Piece> pieces_;
  std::vector<std::byte> wide_partial_;
  Phase phase_ = Phase::kDone;
  int told_ = 0, heard_ = 0;
  bool all_able_ = true;
};

void Direct::start(const Batch& batch) {
  all_able_ = true;
  for (const OperationPtr& operation : batch) {
    all_able_ &= !operation->location.empty();
    if (!all_able_) break;
    for (const Tensor& tensor : operation->tensors) {
      const Reduction how(tensor.dtype, operation->op, link_.size(), true);
      const Range range = segment_of(tensor.count, link_.rank(), link_.size());
      std::byte* of_rank_0 = tensor.output - link_.rank() * tensor.stride;
      if (range.count == 0) continue;
      pieces_.push_back(
          {how, of_rank_0 + range.first * how.element_bytes(), tensor.stride, range.count});
    }
  }
  enter(Phase::kGreeting);
}

void Direct::enter(Phase phase) {
  phase_ = phase;
  told_ = heard_ = 0;
}

bool Direct::advance() {
  if (phase_ == Phase::kReducing) {
    if (!pieces_.empty()) reduce_chunk(pieces_.back());
    if (!pieces_.empty() && pieces_.back().count == 0) pieces_.pop_back();
    // Check after every chunk, since a rank that has given up may reuse its array.
    for (int distance = 1; distance < link_.size(); ++distance) {
      link_.confirm_reads(link_.neighbour(distance));
    }
    if (!pieces_.empty()) return true;
    enter(Phase::kParting);
  }
  const bool moved = advance_barrier();
  if (!barrier_passed()) return moved;
  if (!all_able_) pieces_.clear();
  enter(phase_ == Phase::kGreeting && all_able_ ? Phase::kReducing : Phase::kDone);
  return true;
}

bool Direct::advance_barrier() {
  const int before = told_ + heard_;
  while (told_ < link_.size() - 1) {
    std::optional<Packet> packet = link_.try_acquire();
    if (!packet) break;
    packet->tag = all_able_;
    link_.send(link_.neighbour(++told_), *packet);
  }
  while (heard_ < link_.size() - 1) {
    const std::optional<Packet> packet = link_.try_receive(link_.neighbour(-1 - heard_));
    if (!packet) break;
    all_able_ &= packet->tag != 0;
    link_.release(*packet);
    ++heard_;
  }
  return told_ + heard_ > before;
}

void Direct::reduce_chunk(Piece& piece) {
  const Reduction& reduction = piece.reduction;
  const size_t count = std::min(piece.count, kChunkBytes / reduction.partial_bytes());
  const size_t bytes = count * reduction.element_bytes();
  const auto at = [&](int position) {
    return piece.first + link_.neighbour(position) * piece.stride;
  };
  // This rank's own input holds the partial result, unless that needs a wider type.
  const bool wide = reduction.partial_bytes() > reduction.element_bytes();
  if (wide) wide_partial_.resize(kChunkBytes);
  std::byte* partial = wide ? wide_partial_.data() : at(0);

  const StandardFloatMode float_mode;
  const int first = wide ? 0 : 1, last = link_.size() - 1;
  for (int position = first; position <= last; ++position) {
    reduction.apply(link_.rank(), position, at(position), partial, at(position), count);
  }
  for (int position = first; position < last; ++position) isa_.copy(partial, at(position), bytes);
  piece.first += bytes;
  piece.count -= count;
}

}  // namespace

std::unique_ptr<Collective> make_direct(const Transport& transport) {
  return std::make_unique<Direct>(*transport.data);
}

}  // namespace ringreduce
