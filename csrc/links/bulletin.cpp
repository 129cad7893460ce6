#include "links/bulletin.h"

namespace ringreduce {
namespace {

constexpr size_t kLineBytes = 64, kPageBytes = 4096;
// With these extra lines, the ranks' headers do not all fall into the same set of a cache.
constexpr size_t kSlotBytes = Bulletin::kRoom + 6 * kLineBytes;

constexpr size_t rounded_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

// There is one for each of the two slots. The pieces' states follow it, and then the results.
struct Bulletin::Common {
  alignas(128) std::atomic<uint64_t> opened;       // This is the latest turn with a note.
  alignas(128) std::atomic<uint64_t> asked, told;  // Sleepers were woken for these turns.
};

size_t Bulletin::bytes_for(int size) {
  const size_t common = rounded_up(sizeof(Common) + size * sizeof(uint64_t), 128) + kMostData;
  return rounded_up(2 * (common + size * kSlotBytes), kPageBytes);
}

Bulletin::Bulletin(std::shared_ptr<std::byte> start, Doorbell* doorbells, int rank, int size)
    : start_(std::move(start)),
      doorbells_(doorbells),
      rank_(rank),
      size_(size),
      common_bytes_(rounded_up(sizeof(Common) + size * sizeof(uint64_t), 128) + kMostData),
      heard_(size) {}

Bulletin::Common& Bulletin::common(uint64_t turn) const {
  return *reinterpret_cast<Common*>(start_.get() + turn % 2 * common_bytes_);
}

Bulletin::Header& Bulletin::header(int rank, uint64_t turn) const {
  std::byte* slots = start_.get() + 2 * common_bytes_;
  return *reinterpret_cast<Header*>(slots + (2 * rank + turn % 2) * kSlotBytes);
}

std::byte* Bulletin::begin_note(size_t head) {
  first_ = static_cast<uint16_t>(rounded_up(sizeof(Header) + head, kLineBytes) - head);
  return reinterpret_cast<std::byte*>(&header(rank_, turn_ + 1)) + first_;
}

void Bulletin::post(size_t bytes, bool continues) {
  Header& own = header(rank_, ++turn_);
  own.first = first_;
  own.bytes = static_cast<uint32_t>(bytes);
  own.continues = continues;
  own.turn.store(turn_, std::memory_order_release);
  heard_ = 0;
  // With one peer, its own header says as much, and another line would cost a tenth of a turn.
  if (size_ > 2) common(turn_).opened.store(turn_, std::memory_order_relaxed);
  if (size_ > 2) return wake_once(common(turn_).asked);
  doorbells_[size_ - 1 - rank_].ring();
}

bool Bulletin::requested() const {
  const uint64_t next = turn_ + 1;
  const auto& latest = size_ > 2 ? common(next).opened : header(size_ - 1 - rank_, next).turn;
  return latest.load(std::memory_order_relaxed) == next;
}

bool Bulletin::advance() {
  const int before = heard_;
  while (heard_ < size_ &&
         (heard_ == rank_ || header(heard_, turn_).turn.load(std::memory_order_acquire) == turn_)) {
    ++heard_;
  }
  if (heard_ == size_ && before < size_ && size_ > 2) wake_once(common(turn_).told);
  return heard_ > before;
}

// A rank that begins to listen later looks for work before it sleeps, so once is enough.
void Bulletin::wake_once(std::atomic<uint64_t>& last_woken) {
  if (last_woken.load(std::memory_order_relaxed) == turn_) return;
  if (last_woken.exchange(turn_) == turn_) return;
  for (int peer = 0; peer < size_; ++peer) doorbells_[peer].ring();
}

std::string_view Bulletin::note_of(int rank) const {
  const Header& theirs = header(rank, turn_);
  return {reinterpret_cast<const char*>(&theirs) + theirs.first, theirs.bytes};
}

// A piece's state is twice the turn once it is claimed, and one more once it is published.
std::atomic<uint64_t>& Bulletin::state_of(int piece) const {
  return reinterpret_cast<std::atomic<uint64_t>*>(&common(turn_) + 1)[piece];
}

bool Bulletin::claim(int piece) {
  uint64_t state = state_of(piece).load(std::memory_order_relaxed);
  return state / 2 != turn_ && state_of(piece).compare_exchange_strong(state, 2 * turn_);
}

void Bulletin::publish(int piece) {
  state_of(piece).store(2 * turn_ + 1, std::memory_order_release);
}

bool Bulletin::is_published(int piece) const {
  return state_of(piece).load(std::memory_order_acquire) == 2 * turn_ + 1;
}

std::byte* Bulletin::results() const {
  return reinterpret_cast<std::byte*>(&common(turn_)) + common_bytes_ - kMostData;
}

}  // namespace ringreduce
