// Lets each rank of a host post a note that all the others read where it lies.
//
// Ranks post in *turns*. A turn is complete once all have posted, and its notes stay valid until
// this rank posts again: a rank has two *slots*, and none can get two turns ahead of another.
// So a turn takes one step, however many ranks there are.
#pragma once

#include <memory>
#include <string_view>

#include "links/doorbell.h"

namespace ringreduce {

class Bulletin {
 public:
  static constexpr size_t kMostData = 128 << 10;
  static constexpr size_t kRoom = kMostData + 2048;  // A note may have some words besides its data.

  static size_t bytes_for(int size);
  // `start` has bytes_for(size) of zeros in shared memory. Each rank has one of the `doorbells`.
  Bulletin(std::shared_ptr<std::byte> start, Doorbell* doorbells, int rank, int size);

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Returns where to write the next note, so that a cache line starts `head` bytes into it.
  std::byte* begin_note(size_t head = 0);
  void post(size_t bytes, bool continues = false);

  // Has another rank posted for a turn that this one has yet to take?
  bool requested() const;
  // Looks for the notes that are missing, and says whether any has come.
  bool advance();
  // Returns a rank whose note is missing, or -1 once the turn is complete.
  int awaited() const { return heard_ < size_ ? heard_ : -1; }

  std::string_view note_of(int rank) const;
  bool continues(int rank) const { return header(rank, turn_).continues; }

  // Ranks can share work on a turn's notes, in up to size() pieces. The first to claim a piece
  // writes to results(), which has kMostData bytes, and then publishes it.
  bool claim(int piece);
  void publish(int piece);
  bool is_published(int piece) const;
  std::byte* results() const;

 private:
  struct Header {
    std::atomic<uint64_t> turn;
    uint32_t bytes;
    uint16_t first, continues;
  };
  struct Common;

  Header& header(int rank, uint64_t turn) const;
  Common& common(uint64_t turn) const;
  std::atomic<uint64_t>& state_of(int piece) const;
  void wake_once(std::atomic<uint64_t>& last_woken);

  const std::shared_ptr<std::byte> start_;
  Doorbell* const doorbells_;
  const int rank_, size_;
  const size_t common_bytes_;
  uint64_t turn_ = 0;
  uint16_t first_ = 0;
  int heard_;
};

}  // namespace ringreduce
