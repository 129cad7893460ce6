// Pairs the calls that ranks announce. Every rank feeds its matcher the same announcements in the
// same order, so all reach the same matches in the same order with no coordinator.
#pragma once

#include <functional>
#include <unordered_map>

#include "engine/operation.h"

namespace ringreduce {

// What one rank announced about one operation.
struct Call {
  bool announced = false;
  std::string signature;
  std::string rows;     // its first dimensions, where they may differ
  std::string payload;  // its data, if that was small enough to travel along
};

// Appends an operation to the message that this rank sends in the next round.
void announce(const Operation& operation, bool with_payload, std::string& message);

class Matcher {
 public:
  // Told of each operation that all ranks have announced, with their calls by rank.
  using Listener = std::function<void(OperationPtr, const std::vector<Call>&)>;

  Matcher(int size, Listener on_match) : size_(size), on_match_(std::move(on_match)) {}

  // Takes one rank's message. With this rank's own come the operations that it announces.
  void add(int rank, std::string_view message, const std::vector<OperationPtr>* own);

  // The ranks that have yet to announce `operation`; none if it is not waiting here.
  std::vector<int> missing_ranks(const Operation& operation) const;

  // Forgets everything, and returns this rank's operations that were waiting.
  std::vector<OperationPtr> take_unmatched();

 private:
  struct Repeat {
    int rank;
    Call call;
    OperationPtr own;
  };

  struct Entry {
    std::vector<Call> calls;
    int announced = 0;
    OperationPtr own;
    // A rank whose call was refused goes on at once, and may use the name again.
    std::vector<Repeat> repeats;
  };

  using Table = std::unordered_map<std::string, Entry>;

  Table::iterator entry_for_key();
  void add_call(int rank, OperationPtr own);

  int size_;
  Listener on_match_;
  Table table_;
  // Reused, so that a steady stream of operations allocates nothing.
  std::vector<Table::node_type> spare_entries_;
  std::string key_;
  Call call_;
};

}  // namespace ringreduce
