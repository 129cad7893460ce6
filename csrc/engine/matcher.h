// Pairs the calls that ranks announce. Every rank feeds its matcher the same announcements in the
// same order, so all reach the same matches in the same order with no coordinator.
#pragma once

#include <functional>
#include <unordered_map>

#include "engine/operation.h"

namespace ringreduce {

// What one rank announced about one operation.
struct Call {
  std::string_view key;
  std::string_view signature;
  std::string_view rows;     // its first dimensions, where they may differ
  std::string_view payload;  // its data, if that was small enough to travel along
};

// Appends an operation to the message that this rank sends in the next round.
void announce(const Operation& operation, bool with_payload, std::string& message);

class Matcher {
 public:
  // Told of each operation that all ranks have announced, with their calls by rank.
  using Listener = std::function<void(const OperationPtr&, const std::vector<Call>&)>;

  Matcher(int rank, int size, Listener on_match)
      : rank_(rank), size_(size), on_match_(std::move(on_match)), calls_(size) {}

  // Takes every rank's message of one round, and the operations that this rank's announces.
  void add_round(const std::vector<std::string_view>& messages,
                 const std::vector<OperationPtr>& own);

  // The ranks that have yet to announce `operation`; none if it is not waiting here.
  std::vector<int> missing_ranks(const Operation& operation) const;

  // Forgets everything, and returns this rank's operations that were waiting.
  std::vector<OperationPtr> take_unmatched();

 private:
  struct Repeat {
    int rank;
    std::string announcement;
    OperationPtr own;
  };

  struct Entry {
    std::vector<std::string> announcements;  // by rank; empty until it comes
    int announced = 0;
    OperationPtr own;
    // A rank whose call was refused goes on at once, and may use the name again.
    std::vector<Repeat> repeats;
  };

  using Table = std::unordered_map<std::string, Entry>;

  bool in_step(const std::vector<std::string_view>& messages);
  void add(int rank, std::string_view key, std::string_view announcement, OperationPtr own);
  Table::iterator entry_for(std::string_view key);
  void match(Table::iterator position);

  const int rank_, size_;
  Listener on_match_;
  Table table_;
  // Reused, so that a steady stream of operations allocates nothing.
  std::vector<Table::node_type> spare_entries_;
  std::vector<Call> calls_;
  std::string key_;
};

}  // namespace ringreduce
