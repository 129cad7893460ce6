// Adasum, which adds tensors that are orthogonal and averages those that are equal. Two give
//
//   (1 - a.b / 2 a.a) a + (1 - a.b / 2 b.b) b
//
// and more are combined in a tree: ranks 0 and 1, 2 and 3 and so on, then those pairs in pairs. One
// with no partner on some level moves up as it is.
//
// Rank s first collects segment s of every rank's tensors. On each level, the ranks add up their
// parts of the dot products, and each mixes its own segments. At the end a ring spreads the result.
#include <array>

#include "collectives/collective.h"
#include "ring/ring.h"
#include "ring/two_steps.h"

namespace ringreduce {
namespace {

constexpr size_t kBlockElements = 1 << 16;  // Changing it changes the last bits of dot products.
constexpr double kSmallestSquaredNorm = 1.5e-154;  // A tensor below this counts as zeros.

class Adasum final : public Collective {
 public:
  explicit Adasum(Link& link) : link_(link), sums_(link), ring_(link) {}

  void start(const Batch& batch) override;
  bool advance() override;
  bool done() const override { return phase_ == kDone; }

 private:
  enum Phase { kCollecting, kMultiplying, kAdding, kMixing, kSpreading, kDone };

  // This is one rank's segment of one tensor.
  struct Piece {
    size_t first, bytes;
  };

  struct Cursor {
    int distance = 1;
    size_t tensor = 0, offset = 0;
  };

  Piece piece_of(const Tensor& tensor, int owner) const;
  template <class Copy>
  size_t fill_packet(Cursor& cursor, int owner, Copy copy);
  bool send();
  bool receive();
  void enter(Phase phase);
  void work_on_block();
  std::byte* copy_of(int rank, size_t tensor) const {
    return copies_.get() + (rank - (rank > link_.rank())) * starts_.back() + starts_[tensor];
  }
  // Once a rank's own input has been mixed, its output holds what would be its copy.
  std::byte* place_of(int rank, size_t tensor) const;
  const std::byte* value_of(int rank, size_t tensor) const;
  int pairs() const { return (link_.size() + stride_ - 1) / stride_ / 2; }

  Link& link_;
  const InstructionSet& isa_ = best_instruction_set();
  TwoSteps sums_;
  Ring ring_;
  std::vector<const Tensor*> tensors_;
  std::vector<size_t> starts_;  // These are the tensors' offsets in one rank's copy, then its size.
  Buffer copies_;
  std::vector<std::array<double, 3>> dots_;  // by tensor, then by pair
  Cursor sent_, received_, worked_;
  int stride_ = 1;  // On this level, rank r is paired with r + stride_.
  bool has_mixed_own_ = false;
  Phase phase_ = kDone;
};

Adasum::Piece Adasum::piece_of(const Tensor& tensor, int owner) const {
  const Range range = segment_of(tensor.count, owner, link_.size());
  return {range.first * info(tensor.dtype).bytes, range.count * info(tensor.dtype).bytes};
}

std::byte* Adasum::place_of(int rank, size_t tensor) const {
  if (rank != link_.rank()) return copy_of(rank, tensor);
  return tensors_[tensor]->output + piece_of(*tensors_[tensor], rank).first;
}

const std::byte* Adasum::value_of(int rank, size_t tensor) const {
  if (rank != link_.rank() || has_mixed_own_) return place_of(rank, tensor);
  return tensors_[tensor]->input + piece_of(*tensors_[tensor], rank).first;
}

void Adasum::start(const Batch& batch) {
  tensors_.clear();
  starts_.assign(1, 0);
  for (const OperationPtr& operation : batch) {
    for (const Tensor& tensor : operation->tensors) {
      tensors_.push_back(&tensor);
      starts_.push_back(starts_.back() + piece_of(tensor, link_.rank()).bytes);
    }
  }
  copies_ = allocate_buffer((link_.size() - 1) * starts_.back());
  sent_ = received_ = {};
  stride_ = 1;
  has_mixed_own_ = false;
  phase_ = kCollecting;
}

// Goes through as much of the owner's pieces as a packet holds, and returns how much that was.
template <class Copy>
size_t Adasum::fill_packet(Cursor& cursor, int owner, Copy copy) {
  size_t used = 0;
  for (; cursor.tensor < tensors_.size(); ++cursor.tensor, cursor.offset = 0) {
    const Piece piece = piece_of(*tensors_[cursor.tensor], owner);
    const size_t bytes = std::min(piece.bytes - cursor.offset, link_.packet_bytes() - used);
    copy(piece.first, used, bytes);
    used += bytes;
    if ((cursor.offset += bytes) < piece.bytes) return used;
  }
  cursor = {cursor.distance + 1};
  return used;
}

bool Adasum::send() {
  std::optional<Packet> packet = sent_.distance < link_.size() ? link_.try_acquire() : std::nullopt;
  if (!packet) return false;
  const int peer = link_.neighbour(sent_.distance);
  packet->size = fill_packet(sent_, peer, [&](size_t first, size_t at, size_t bytes) {
    isa_.hand_over(tensors_[sent_.tensor]->input + first + sent_.offset, packet->data + at, bytes);
  });
  link_.send(peer, *packet);
  return true;
}

bool Adasum::receive() {
  if (received_.distance == link_.size()) return false;
  const int peer = link_.neighbour(-received_.distance);
  const std::optional<Packet> packet = link_.try_receive(peer);
  if (!packet) return false;
  fill_packet(received_, link_.rank(), [&](size_t, size_t at, size_t bytes) {
    isa_.hand_over(packet->data + at, copy_of(peer, received_.tensor) + received_.offset, bytes);
  });
  link_.release(*packet);
  return true;
}

void Adasum::enter(Phase phase) {
  phase_ = phase;
  worked_ = {};
  if (phase == kMultiplying) dots_.assign(tensors_.size() * pairs(), {});
  for (size_t index = 0; index < tensors_.size() && phase == kAdding; ++index) {
    auto* own = reinterpret_cast<std::byte*>(&dots_[index * pairs()]);
    sums_.add_reduction({DType::kFloat64, Op::kSum, link_.size(), true}, own, own, 3 * pairs());
  }
  for (size_t index = 0; index < tensors_.size() && phase == kSpreading; ++index) {
    for (int owner = 0; owner < link_.size(); ++owner) {
      const Piece piece = piece_of(*tensors_[index], owner);
      std::byte* place = tensors_[index]->output + piece.first;
      ring_.add_spread(owner, place, place, piece.bytes);
    }
  }
  if (phase == kAdding) sums_.start();
  if (phase == kSpreading) ring_.start();
}

// Multiplies or mixes the next block of one tensor, for every pair of this level.
void Adasum::work_on_block() {
  const StandardFloatMode float_mode;
  const size_t index = worked_.tensor, offset = worked_.offset;
  const Tensor& tensor = *tensors_[index];
  const size_t each = info(tensor.dtype).bytes, bytes = piece_of(tensor, link_.rank()).bytes;
  const size_t count = std::min((bytes - offset) / each, kBlockElements);
  const AdasumKernels kernels = isa_.adasum(tensor.dtype);
  for (int pair = 0; pair < pairs(); ++pair) {
    const int left = 2 * pair * stride_;
    const std::byte* a = value_of(left, index) + offset;
    const std::byte* b = value_of(left + stride_, index) + offset;
    std::array<double, 3>& dots = dots_[index * pairs() + pair];
    if (phase_ == kMultiplying) {
      kernels.dots(a, b, count, dots.data());
      continue;
    }
    const auto weight = [&](double squared_norm) {
      return squared_norm < kSmallestSquaredNorm ? 1 : 1 - dots[0] / squared_norm / 2;
    };
    std::byte* to = place_of(2 * stride_ >= link_.size() ? link_.rank() : left, index);
    kernels.mix(a, weight(dots[1]), b, weight(dots[2]), to + offset, count);
  }
  if ((worked_.offset += count * each) == bytes) worked_ = {1, index + 1};
}

bool Adasum::advance() {
  if (phase_ == kCollecting) {
    bool moved = send();
    moved |= receive();
    if (std::min(sent_.distance, received_.distance) < link_.size()) return moved;
    enter(kMultiplying);
  } else if (phase_ == kAdding) {
    const bool moved = sums_.advance();
    if (!sums_.done()) return moved;
    enter(kMixing);
  } else if (phase_ == kSpreading) {
    const bool moved = ring_.advance();
    if (!ring_.done()) return moved;
    copies_ = nullptr;
    phase_ = kDone;
  } else if (worked_.tensor < tensors_.size()) {
    work_on_block();
  } else if (phase_ == kMultiplying) {
    enter(kAdding);
  } else {
    has_mixed_own_ |= link_.rank() % (2 * stride_) == 0 && link_.rank() + stride_ < link_.size();
    stride_ *= 2;
    enter(stride_ < link_.size() ? kMultiplying : kSpreading);
  }
  return true;
}

}  // namespace

std::unique_ptr<Collective> make_adasum(const Transport& transport) {
  return std::make_unique<Adasum>(*transport.data);
}

}  // namespace ringreduce
