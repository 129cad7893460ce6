#include "engine/rounds.h"

#include <cstring>
#include <utility>

#include "engine/exchange.h"
#include "kernels/kernels.h"

namespace ringreduce {
namespace {

// A shorter message shares a cache line with its header, and a longer one has aligned data.
constexpr size_t kSmallestAligned = 256;
constexpr size_t kHeadInFirstLine = 48;

// A round is one turn of a bulletin, or several if a message does not fit.
class SharedRounds final : public Rounds {
 public:
  explicit SharedRounds(Bulletin& bulletin) : bulletin_(bulletin), pieced_(bulletin.size()) {}

  bool requested() override { return bulletin_.requested(); }

  void start(std::string_view words, const Operation* payload) override {
    const size_t data = payload ? payload->bytes : 0;
    running_ = true;
    is_pieced_ = false;
    if (words.size() + data > Bulletin::kRoom) {
      append_payload(own_.assign(words), payload);
      unsent_ = own_;
      has_own_copy_ = true;
      return post_next_piece();
    }
    std::byte* note =
        bulletin_.begin_note(data < kSmallestAligned ? kHeadInFirstLine : words.size());
    std::memcpy(note, words.data(), words.size());
    note += words.size();
    for (size_t index = 0; payload && index < payload->tensors.size(); ++index) {
      const Tensor& tensor = payload->tensors[index];
      isa_.hand_over(tensor.input, std::exchange(note, note + tensor.bytes()), tensor.bytes());
    }
    bulletin_.post(words.size() + data);
    // Reading its own note back would be slow, since the other cores take those cache lines.
    has_own_copy_ = data < kSmallestAligned;
    if (has_own_copy_) append_payload(own_.assign(words), payload);
  }

  bool advance() override {
    const bool moved = bulletin_.advance();
    if (bulletin_.awaited() >= 0) return moved;
    running_ = !unsent_.empty();
    for (int rank = 0; rank < bulletin_.size(); ++rank) {
      running_ |= rank != bulletin_.rank() && bulletin_.continues(rank);
    }
    for (int rank = 0; rank < bulletin_.size() && (running_ || is_pieced_); ++rank) {
      if (!is_pieced_) pieced_[rank].clear();
      pieced_[rank].append(bulletin_.note_of(rank));
    }
    is_pieced_ |= running_;
    if (running_) post_next_piece();
    return true;
  }

  bool done() const override { return !running_; }

  std::string_view message(int rank) const override {
    if (has_own_copy_ && rank == bulletin_.rank()) return own_;
    return is_pieced_ ? std::string_view(pieced_[rank]) : bulletin_.note_of(rank);
  }

  int awaited_peer() const override { return running_ ? bulletin_.awaited() : -1; }

 private:
  void post_next_piece() {
    const std::string_view piece = unsent_.substr(0, Bulletin::kRoom);
    piece.copy(reinterpret_cast<char*>(bulletin_.begin_note()), piece.size());
    unsent_.remove_prefix(piece.size());
    bulletin_.post(piece.size(), !unsent_.empty());
  }

  Bulletin& bulletin_;
  const InstructionSet& isa_ = best_instruction_set();
  std::string own_;
  std::string_view unsent_;
  std::vector<std::string> pieced_;
  bool running_ = false, is_pieced_ = false, has_own_copy_ = false;
};

}  // namespace

std::unique_ptr<Rounds> make_rounds(const Transport& transport) {
  if (transport.rounds) return std::make_unique<SharedRounds>(*transport.rounds);
  return std::make_unique<Exchange>(*transport.control);
}

void append_payload(std::string& message, const Operation* payload) {
  for (size_t index = 0; payload && index < payload->tensors.size(); ++index) {
    const Tensor& tensor = payload->tensors[index];
    message.append(reinterpret_cast<const char*>(tensor.input), tensor.bytes());
  }
}

}  // namespace ringreduce
