// Pairs the calls that ranks announce. Every rank feeds its matcher the same announcements in the
// same order, so all reach the same matches in the same order with no coordinator.
//
// A rank that has *joined* is not waited for, until all have joined. If its join has terms, it is
// *recalled* for the first operation with the same terms, which it must then submit.
#pragma once

#include <unordered_map>

#include "operations/operation.h"
#include "operations/wire.h"

namespace ringreduce {

// A call that a rank is waiting in.
struct OpenCall {
  int rank;
  std::optional<std::string> name;
  std::string signature;
};

class Matcher {
 public:
  class Listener {
   public:
    // `calls` is indexed by rank. A joined rank's entry is its join, and there `own` is null.
    virtual void on_match(const OperationPtr& own, const std::vector<Announcement>& calls) = 0;
    virtual void on_join_end(Operation& join) = 0;

   protected:
    ~Listener() = default;
  };

  Matcher(int rank, int size, Listener& listener);

  // Appends an operation to this rank's next message. After a join, nothing more may be announced
  // until that has ended. `with_payload`, the caller must send the operation's data next.
  void announce(const OperationPtr& operation, bool with_payload, std::string& message);
  bool joining() const { return own_join_ != nullptr; }

  void add_round(const std::vector<std::string_view>& messages);

  // Returns the ranks that have yet to announce `operation`, or none if it awaits no match.
  std::vector<int> missing_ranks(const Operation& operation) const;
  // Returns the earliest unmatched call of each of these ranks that has one.
  std::vector<OpenCall> open_calls(const std::vector<int>& ranks) const;

  // Forgets everything, and returns this rank's operations that had not matched.
  std::vector<OperationPtr> take_unmatched();

 private:
  struct Repeat {
    int rank;
    std::string announcement;
    OperationPtr own;
  };

  struct Entry {
    std::vector<std::string> announcements;  // A rank's entry is empty until it has announced.
    int announced = 0;
    uint64_t arrival = 0;
    OperationPtr own;
    // A rank whose call was refused goes on at once, and may use the name again.
    std::vector<Repeat> repeats;
  };

  using Table = std::unordered_map<std::string, Entry>;

  bool next_are_in_step();
  void add(int rank, std::string_view key, std::string_view announcement, OperationPtr own);
  Table::iterator entry_for(std::string_view key);
  bool awaits(const Entry& entry, int rank) const;
  void match_if_ready(Table::iterator position);
  bool recall_for(std::string_view key, std::string_view signature);
  void add_join(int rank, std::string_view announcement);
  void end_own_join(int last_to_join, uint64_t next_number);

  const int rank_, size_;
  Listener& listener_;
  Table table_;
  uint64_t arrivals_ = 0;
  uint64_t unnamed_count_ = 0;
  std::vector<OperationPtr> announced_;  // These were announced in the open round.

  std::vector<std::string> joins_;  // A rank's entry announces its join, or is empty.
  int joined_count_ = 0;
  std::vector<int> join_order_;  // A recalled rank keeps its place.
  OperationPtr own_join_;

  // These are reused, so that a steady stream of operations allocates nothing.
  std::vector<Table::node_type> spare_entries_;
  std::vector<Reader> readers_;
  std::vector<Announcement> calls_;
  std::string key_;
};

}  // namespace ringreduce
