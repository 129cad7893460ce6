#include "ring/two_steps.h"

namespace ringreduce {

void TwoSteps::add_reduction(const Reduction& reduction, const std::byte* input, std::byte* output,
                             size_t count) {
  for (int owner = 0; owner < link_.size(); ++owner) {
    const Range range = segment_of(count, owner, link_.size());
    if (range.count == 0) return;
    const size_t offset = range.first * reduction.element_bytes();
    Segment& segment = segments_[owner];
    segment.pieces.push_back({reduction, input + offset, output + offset, range.count});
    segment.bytes += segment.pieces.back().bytes();
  }
}

void TwoSteps::start() {
  inputs_sent_ = inputs_received_ = results_sent_ = results_received_ = {};
  received_.resize(std::max(received_.size(), segments_[link_.rank()].bytes));
  partial_.resize(2 * received_.size());
  fold(0);
  running_ = true;
}

bool TwoSteps::advance() {
  bool moved = send(inputs_sent_, false);
  moved |= receive(inputs_received_, false);
  // Between two ranks, a result must never overtake an input.
  if (is_through(inputs_received_)) {
    moved |= is_through(inputs_sent_) && send(results_sent_, true);
    moved |= receive(results_received_, true);
  }
  if (!is_through(results_sent_) || !is_through(results_received_) || !link_.flush()) return moved;
  for (Segment& segment : segments_) {
    segment.pieces.clear();
    segment.bytes = 0;
  }
  running_ = false;
  return true;
}

// Calls `each_part` with a piece, an offset in it, an offset in the range, and a length.
template <class Visit>
void TwoSteps::visit(const Segment& segment, Range bytes, Visit each_part) {
  size_t start = 0;
  for (const Piece& piece : segment.pieces) {
    const size_t first = std::max(start, bytes.first);
    const size_t end = std::min(start + piece.bytes(), bytes.first + bytes.count);
    if (first < end) each_part(piece, first - start, first - bytes.first, end - first);
    start += piece.bytes();
  }
}

// A rank sends backwards round the ring, so that each owner gets its inputs in the ring's order.
bool TwoSteps::send(Cursor& cursor, bool results) {
  for (; !is_through(cursor); cursor = {cursor.distance + 1, 0}) {
    const int peer = link_.neighbour(-cursor.distance);
    const Segment& segment = segments_[results ? link_.rank() : peer];
    if (cursor.offset == segment.bytes) continue;
    std::optional<Packet> packet = link_.try_acquire();
    if (!packet) return false;
    packet->size = std::min(segment.bytes - cursor.offset, link_.packet_bytes());
    visit(segment, {cursor.offset, packet->size},
          [&](const Piece& piece, size_t from, size_t to, size_t bytes) {
            std::copy_n((results ? piece.output : piece.input) + from, bytes, packet->data + to);
          });
    cursor.offset += packet->size;
    link_.send(peer, *packet);
    return true;
  }
  return false;
}

bool TwoSteps::receive(Cursor& cursor, bool results) {
  for (; !is_through(cursor); cursor = {cursor.distance + 1, 0}) {
    const int peer = link_.neighbour(cursor.distance);
    const Segment& segment = segments_[results ? peer : link_.rank()];
    if (cursor.offset == segment.bytes) continue;
    const std::optional<Packet> packet = link_.try_receive(peer);
    if (!packet) return false;
    if (results) {
      visit(segment, {cursor.offset, packet->size},
            [&](const Piece& piece, size_t to, size_t from, size_t bytes) {
              std::copy_n(packet->data + from, bytes, piece.output + to);
            });
    } else {
      std::copy_n(packet->data, packet->size, received_.data() + cursor.offset);
    }
    cursor.offset += packet->size;
    link_.release(*packet);
    if (!results && cursor.offset == segment.bytes) fold(cursor.distance);
    return true;
  }
  return false;
}

void TwoSteps::fold(int position) {
  const StandardFloatMode float_mode;
  size_t offset = 0;
  for (const Piece& piece : segments_[link_.rank()].pieces) {
    const std::byte* input = position == 0 ? piece.input : received_.data() + offset;
    piece.how.apply(link_.rank(), position, input, partial_.data() + 2 * offset, piece.output,
                    piece.count);
    offset += piece.bytes();
  }
}

}  // namespace ringreduce
