#include "collectives/direct.h"

namespace ringreduce {
namespace {

// The partial result stays in cache while each rank's input is folded in.
constexpr size_t kChunkBytes = 256 << 10;

}  // namespace

void Direct::add_reduction(const Reduction& reduction, std::byte* own, size_t stride,
                           size_t count) {
  const Range range = segment_of(count, link_.rank(), link_.size());
  std::byte* first = own - link_.rank() * stride + range.first * reduction.element_bytes();
  if (range.count > 0) pieces_.push_back({reduction, first, stride, range.count});
}

void Direct::start(bool able) {
  all_able_ = able;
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
    // After every chunk, since a rank that has given up wants its array back.
    for (int distance = 1; distance < link_.size(); ++distance) {
      link_.confirm_reads(link_.neighbour(distance));
    }
    if (!pieces_.empty()) return true;
    enter(Phase::kParting);
  }
  const bool moved = meet();
  if (!have_met()) return moved;
  if (!all_able_) pieces_.clear();
  enter(phase_ == Phase::kGreeting && all_able_ ? Phase::kReducing : Phase::kDone);
  return true;
}

bool Direct::meet() {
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
  // Unless it must be wider, this rank's own input serves as the partial result.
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

}  // namespace ringreduce
