#include "collectives/posted_reduction.h"

#include "process/clock.h"

namespace ringreduce {
namespace {

using namespace std::chrono_literals;

constexpr size_t kSmallestPiece = 2 << 10;
// Partial results of this many bytes of input stay in the nearest cache, even if they are wider.
constexpr size_t kStepBytes = 8 << 10;
// Only a rank that has lost its core is later than this with a piece.
constexpr auto kPatience = 30us;

// Returns the segment that holds an element. It is the inverse of segment_of().
int segment_with(size_t element, size_t count, int size) {
  const size_t share = count / size, extra = count % size, in_longer = extra * (share + 1);
  return element < in_longer ? element / (share + 1) : extra + (element - in_longer) / share;
}

}  // namespace

void PostedReduction::add(const Reduction& how, const Tensor& tensor, Range part) {
  if (part.count == 0) return;
  spans_.push_back({how, tensor.count, part, bytes_, tensor.output});
  bytes_ += part.count * how.element_bytes();
}

// Visits the elements of each span that start within these bytes of a copy.
template <class Visit>
void PostedReduction::for_each_in(Range bytes, Visit visit) const {
  const auto is_after = [](size_t offset, const Span& span) { return offset < span.offset; };
  auto span = std::upper_bound(spans_.begin(), spans_.end(), bytes.first, is_after) - 1;
  for (const size_t end = bytes.first + bytes.count; span != spans_.end() && span->offset < end;
       ++span) {
    const size_t each = span->how.element_bytes();
    const auto before = [&](size_t offset) {
      const size_t within = std::max(offset, span->offset) - span->offset;
      return std::min(span->part.count, (within + each - 1) / each);
    };
    const size_t first = before(bytes.first);
    visit(*span, Range{span->part.first + first, before(end) - first});
  }
}

void PostedReduction::run(const std::vector<const std::byte*>& copies, Bulletin* sharing) {
  const StandardFloatMode float_mode;
  const auto posted_at = [](const Span& span, size_t element) {
    return span.offset + (element - span.part.first) * span.how.element_bytes();
  };
  const auto reduce_alone = [&](const Span& span, Range elements) {
    reduce(span, elements, copies, nullptr);
  };
  if (!sharing || bytes_ > Bulletin::kMostData) {
    for (const Span& span : spans_) reduce_alone(span, span.part);
  } else if (bytes_ > 0) {
    const int pieces = std::clamp<int>(bytes_ / kSmallestPiece, 1, size_);
    const auto bytes_of = [&](int piece) {
      const Range lines = segment_of((bytes_ + 63) / 64, piece, pieces);
      return Range{lines.first * 64, lines.count * 64};
    };
    is_own_.assign(pieces, false);
    for (int turn = 0; turn < pieces; ++turn) {
      const int piece = (sharing->rank() + turn) % pieces;
      if (!(is_own_[piece] = sharing->claim(piece))) continue;
      for_each_in(bytes_of(piece), [&](const Span& span, Range elements) {
        reduce(span, elements, copies, sharing->results() + posted_at(span, elements.first));
      });
      sharing->publish(piece);
    }
    Clock::time_point limit{};
    for (int piece = 0; piece < pieces; ++piece) {
      if (is_own_[piece]) continue;
      if (!sharing->is_published(piece) && limit == Clock::time_point{})
        limit = Clock::now() + kPatience;
      while (!sharing->is_published(piece) && Clock::now() < limit) continue;
      if (!sharing->is_published(piece)) {
        for_each_in(bytes_of(piece), reduce_alone);
        continue;
      }
      for_each_in(bytes_of(piece), [&](const Span& span, Range elements) {
        const size_t each = span.how.element_bytes();
        best_instruction_set().copy(sharing->results() + posted_at(span, elements.first),
                                    span.output + elements.first * each, elements.count * each);
      });
    }
  }
  spans_.clear();
  bytes_ = 0;
}

// The results go to the span's output, and to `shared` too unless that is null.
void PostedReduction::reduce(const Span& span, Range elements,
                             const std::vector<const std::byte*>& copies, std::byte* shared) {
  alignas(64) std::byte partial[2 * kStepBytes];
  const size_t each = span.how.element_bytes(), end = elements.first + elements.count;
  if (elements.count == 0) return;
  int segment = segment_with(elements.first, span.count, size_);
  for (size_t first = elements.first; first < end; ++segment) {
    const Range whole = segment_of(span.count, segment, size_);
    for (const size_t last = std::min(end, whole.first + whole.count); first < last;) {
      const size_t count = std::min(last - first, kStepBytes / each);
      const size_t offset = span.offset + (first - span.part.first) * each;
      for (int position = 0, rank = segment; position < size_; ++position) {
        span.how.apply(segment, position, copies[rank] + offset, partial,
                       span.output + first * each, count);
        rank = rank + 1 < size_ ? rank + 1 : 0;
      }
      if (shared) std::copy_n(partial, count * each, shared + (first - elements.first) * each);
      first += count;
    }
  }
}

}  // namespace ringreduce
