#include "ring/ring.h"

#include <cstring>

namespace ringreduce {
namespace {

// Pieces start on a boundary that suits every element type and vector.
constexpr size_t kPieceAlignment = 32;

}  // namespace

// A packet's *position* counts the ranks it has left behind: 0 where it is loaded, N - 1 where the
// reduction ends, 2N - 2 at the last rank. A spread alone is loaded at position N - 1.

Ring::Ring(Link& link, bool reloading)
    : link_(link), reloading_(reloading), segments_(link.size()) {}

void Ring::add_reduction(const Reduction& reduction, const std::byte* input, std::byte* output,
                         size_t count) {
  const auto index = static_cast<uint32_t>(reductions_.size());
  reductions_.push_back(reduction);
  last_position_ = 2 * link_.size() - 2;
  for (int segment = 0; segment < link_.size(); ++segment) {
    const Range range = segment_of(count, segment, link_.size());
    if (range.count == 0) return;
    const size_t offset = range.first * reduction.element_bytes();
    segments_[segment].pieces.push_back({input + offset, output + offset, range.count, index});
  }
}

void Ring::add_scatter(const Reduction& reduction, int owner, const std::byte* input,
                       std::byte* output, size_t count) {
  if (count == 0) return;
  const auto index = static_cast<uint32_t>(reductions_.size());
  reductions_.push_back(reduction);
  last_position_ = link_.size() - 1;
  // A segment's reduction ends one rank before the one that loads it.
  segments_[(owner + 1) % link_.size()].pieces.push_back(
      {input, owner == link_.rank() ? output : nullptr, count, index});
}

void Ring::add_spread(int origin, const std::byte* input, std::byte* output, size_t bytes) {
  last_position_ = 2 * link_.size() - 2;
  if (bytes > 0) segments_[origin].pieces.push_back({input, output, bytes, 0});
}

void Ring::start() {
  const bool reducing = !reductions_.empty();
  first_position_ = reducing ? 0 : link_.size() - 1;
  for (int index = 0; index < link_.size(); ++index) {
    if (segments_[index].pieces.empty()) continue;
    // The rank that finishes a segment's reduction already has the result.
    const bool both_phases = reducing && last_position_ >= link_.size();
    cursors_left_ += both_phases && index != link_.neighbour(1) ? 2 : 1;
  }
  running_ = true;
}

bool Ring::advance() {
  bool moved = launch();
  moved |= relay();
  if (cursors_left_ > 0 || !link_.flush()) return moved;
  clear();
  return true;
}

bool Ring::launching() const {
  const Segment& own = segments_[link_.rank()];
  return (first_position_ == 0 ? own.reduced : own.spread).piece < own.pieces.size();
}

bool Ring::launch() {
  if (!launching()) return false;
  std::optional<Packet> packet = link_.try_acquire();
  if (!packet) return false;
  packet->size = serve(first_position_, link_.rank(), packet->data);
  packet->tag = first_position_ + 1;
  link_.send(link_.neighbour(1), *packet);
  return true;
}

bool Ring::relay() {
  // With nothing more due from the previous rank, its next packet belongs to the next run.
  if (cursors_left_ == (launching() ? 1 : 0)) return false;
  std::optional<Packet> packet = link_.try_receive(link_.neighbour(-1));
  if (!packet) return false;
  const int position = packet->tag;
  const int origin = link_.neighbour(-((position - first_position_) % link_.size()));
  if (position == last_position_ && reload(origin, packet->data)) {
    packet->tag = 1;
    link_.send(link_.neighbour(1), *packet);
    return true;
  }
  serve(position, origin, packet->data);
  if (position == last_position_) {
    link_.release(*packet);
  } else {
    ++packet->tag;
    link_.send(link_.neighbour(1), *packet);
  }
  return true;
}

// Empties a packet and loads it again in one pass, if the old and the new data each fill it from a
// single piece. Each of its cache lines then moves between the cores once instead of twice.
bool Ring::reload(int origin, std::byte* packet) {
  const bool is_allreduce = first_position_ == 0 && last_position_ >= link_.size();
  if (!reloading_ || !is_allreduce || !launching()) return false;
  Segment &ended = segments_[origin], &own = segments_[link_.rank()];
  const Piece &out = ended.pieces[ended.spread.piece], &in = own.pieces[own.reduced.piece];
  const Reduction &of_out = reductions_[out.reduction], &of_in = reductions_[in.reduction];
  const size_t bytes = link_.packet_bytes();
  const auto fills = [bytes](const Reduction& reduction, size_t count) {
    const size_t each = reduction.element_bytes();
    return each == reduction.partial_bytes() && count * each >= bytes;
  };
  if (!fills(of_out, out.count - ended.spread.element) ||
      !fills(of_in, in.count - own.reduced.element)) {
    return false;
  }
  isa_.exchange(in.input + own.reduced.element * of_in.element_bytes(), packet,
                out.output + ended.spread.element * of_out.element_bytes(), bytes);
  move_on(ended.spread, ended, bytes / of_out.element_bytes());
  move_on(own.reduced, own, bytes / of_in.element_bytes());
  return true;
}

// Does this rank's part for the segment's next packet. Returns the bytes that the packet holds.
uint32_t Ring::serve(int position, int origin, std::byte* packet) {
  Segment& segment = segments_[origin];
  const bool reducing = first_position_ == 0;
  const bool folding = reducing && position < link_.size();
  Cursor& cursor = folding ? segment.reduced : segment.spread;
  const StandardFloatMode float_mode;
  size_t used = 0;
  while (cursor.piece < segment.pieces.size() && used < link_.packet_bytes()) {
    const Piece& piece = segment.pieces[cursor.piece];
    const Reduction* reduction = reducing ? &reductions_[piece.reduction] : nullptr;
    const size_t element_bytes = reducing ? reduction->element_bytes() : 1;
    const size_t packed_bytes = reducing ? reduction->partial_bytes() : 1;
    const size_t count =
        std::min(piece.count - cursor.element, (link_.packet_bytes() - used) / packed_bytes);
    const size_t offset = cursor.element * element_bytes;
    std::byte* output = piece.output ? piece.output + offset : nullptr;
    if (folding) {
      reduction->apply(origin, position, piece.input + offset, packet + used, output, count);
    } else if (position > first_position_) {
      isa_.copy(packet + used, output, count * element_bytes);
    } else {
      isa_.hand_over(piece.input + offset, packet + used, count);
      if (piece.input != piece.output) std::memcpy(output, piece.input + offset, count);
    }
    used += (count * packed_bytes + kPieceAlignment - 1) / kPieceAlignment * kPieceAlignment;
    move_on(cursor, segment, count);
  }
  return static_cast<uint32_t>(used);
}

void Ring::move_on(Cursor& cursor, const Segment& segment, size_t count) {
  cursor.element += count;
  if (cursor.element == segment.pieces[cursor.piece].count) cursor = {cursor.piece + 1, 0};
  if (cursor.piece == segment.pieces.size()) --cursors_left_;
}

void Ring::clear() {
  reductions_.clear();
  for (Segment& segment : segments_) {
    segment.pieces.clear();
    segment.reduced = segment.spread = {};
  }
  running_ = false;
}

}  // namespace ringreduce
