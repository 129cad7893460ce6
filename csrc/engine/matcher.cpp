#include "engine/matcher.h"

#include <algorithm>
#include <utility>

namespace ringreduce {
namespace {

constexpr size_t kSpareEntries = 1024;

Announcement read_announcement(Reader& reader) {
  return {reader.text(), reader.text(), reader.text(), reader.text()};  // Braces fix the order.
}

Announcement read_announcement(std::string_view announcement) {
  Reader reader(announcement);
  return read_announcement(reader);
}

}  // namespace

Matcher::Matcher(int rank, int size, Listener& listener)
    : rank_(rank), size_(size), listener_(listener), joins_(size), calls_(size) {}

void Matcher::announce(const OperationPtr& operation, bool with_payload, std::string& message) {
  announced_.push_back(operation);
  if (operation->kind == Kind::kJoin) own_join_ = operation;
  if (operation->key.empty()) operation->key = unnamed_key(unnamed_count_++);
  put_text(message, operation->key);
  put_text(message, operation->signature);

  std::string rows = operation->location;
  for (const size_t split : operation->splits) put_number(rows, split);
  if (operation->kind == Kind::kAllgather) {
    for (const ResultRows& each : operation->rows) put_number(rows, each.in_input);
  }
  put_text(message, rows);

  put_number(message, with_payload ? operation->bytes : 0);
}

void Matcher::add_round(const std::vector<std::string_view>& messages) {
  readers_.clear();
  for (const std::string_view message : messages) readers_.emplace_back(message);
  size_t next_own = 0;
  while (next_are_in_step()) listener_.on_match(announced_[next_own++], calls_);

  for (int rank = 0; rank < size_; ++rank) {
    for (Reader& reader = readers_[rank]; !reader.empty();) {
      const std::string_view from_here = reader.rest();
      const std::string_view key = read_announcement(reader).key;
      add(rank, key, from_here.substr(0, from_here.size() - reader.rest().size()),
          rank == rank_ ? announced_[next_own++] : nullptr);
    }
  }
  announced_.clear();
}

// Usually all ranks announce the same operation next. If so, this reads it without using the table.
bool Matcher::next_are_in_step() {
  if (!table_.empty()) return false;
  for (int rank = 0; rank < size_; ++rank) {
    if (readers_[rank].empty()) return false;
    calls_[rank] = read_announcement(readers_[rank].rest());
    if (calls_[rank].key != calls_[0].key || is_join(calls_[rank].key)) return false;
  }
  for (int rank = 0; rank < size_; ++rank) readers_[rank].skip_past(calls_[rank].payload);
  return true;
}

void Matcher::add(int rank, std::string_view key, std::string_view announcement, OperationPtr own) {
  if (is_join(key)) return add_join(rank, announcement);
  const auto position = entry_for(key);
  Entry& entry = position->second;
  if (!entry.announcements[rank].empty()) {
    return entry.repeats.push_back({rank, std::string(announcement), std::move(own)});
  }
  entry.announcements[rank] = announcement;
  ++entry.announced;
  if (own) entry.own = std::move(own);
  match_if_ready(position);
}

Matcher::Table::iterator Matcher::entry_for(std::string_view key) {
  key_ = key;
  auto position = table_.find(key_);
  if (position != table_.end()) return position;
  if (spare_entries_.empty()) {
    position = table_.try_emplace(key_).first;
    position->second.announcements.resize(size_);
  } else {
    spare_entries_.back().key() = key_;
    position = table_.insert(std::move(spare_entries_.back())).position;
    spare_entries_.pop_back();
  }
  position->second.arrival = arrivals_++;
  return position;
}

bool Matcher::awaits(const Entry& entry, int rank) const {
  return entry.announcements[rank].empty() && joins_[rank].empty();
}

void Matcher::match_if_ready(Table::iterator position) {
  Entry& entry = position->second;
  if (entry.announced + joined_count_ < size_) return;
  std::string_view signature;
  for (int rank = 0; rank < size_; ++rank) {
    if (awaits(entry, rank)) return;
    const bool absent = entry.announcements[rank].empty();
    calls_[rank] = read_announcement(absent ? joins_[rank] : entry.announcements[rank]);
    if (!absent) signature = calls_[rank].signature;
  }
  if (entry.announced < size_ && recall_for(position->first, signature)) return;
  if (const auto number = number_in(position->first)) {  // A joined rank must keep count too.
    unnamed_count_ = std::max(unnamed_count_, *number + 1);
  }
  listener_.on_match(entry.own, calls_);

  std::vector<Repeat> repeats = std::move(entry.repeats);
  for (std::string& announcement : entry.announcements) announcement.clear();
  entry.announced = 0;
  entry.own = nullptr;
  Table::node_type node = table_.extract(position);
  if (spare_entries_.size() * size_ < 2 * kSpareEntries) spare_entries_.push_back(std::move(node));
  for (Repeat& repeat : repeats) {
    add(repeat.rank, read_announcement(repeat.announcement).key, repeat.announcement,
        std::move(repeat.own));
  }
}

// Recalls the joined ranks in calls_ that asked for this operation, and says if there were any.
bool Matcher::recall_for(std::string_view key, std::string_view signature) {
  const std::optional<uint64_t> number = number_in(key);
  const std::string_view terms = Signature(signature).request.terms;
  if (terms.empty()) return false;
  const int joined_before = joined_count_;
  for (int rank = 0; rank < size_; ++rank) {
    const Announcement& call = calls_[rank];
    if (!is_join(call.key) || Signature(call.signature).request.terms != terms) continue;
    joins_[rank].clear();
    --joined_count_;
    if (rank == rank_) end_own_join(-1, number.value_or(unnamed_count_));
  }
  return joined_count_ < joined_before;
}

void Matcher::add_join(int rank, std::string_view announcement) {
  joins_[rank] = announcement;
  ++joined_count_;
  if (std::count(join_order_.begin(), join_order_.end(), rank) == 0) join_order_.push_back(rank);

  // Match in order of arrival, which unlike the table's order is the same on every rank.
  std::vector<std::pair<uint64_t, std::string>> waiting;
  for (const auto& [key, entry] : table_) waiting.emplace_back(entry.arrival, key);
  std::sort(waiting.begin(), waiting.end());
  for (const auto& [arrival, key] : waiting) match_if_ready(table_.find(key));

  if (joined_count_ < size_) return;
  end_own_join(join_order_.back(), 0);
  for (std::string& join : joins_) join.clear();
  joined_count_ = 0;
  join_order_.clear();
}

void Matcher::end_own_join(int last_to_join, uint64_t next_number) {
  unnamed_count_ = next_number;
  own_join_->last_to_join = last_to_join;
  listener_.on_join_end(*std::exchange(own_join_, nullptr));
}

std::vector<int> Matcher::missing_ranks(const Operation& operation) const {
  const auto found = table_.find(operation.key);
  const bool is_own_join = &operation == own_join_.get() && !joins_[rank_].empty();
  std::vector<int> missing;
  for (int rank = 0; rank < size_; ++rank) {
    if (is_own_join ? joins_[rank].empty() : found != table_.end() && awaits(found->second, rank)) {
      missing.push_back(rank);
    }
  }
  return missing;
}

std::vector<OpenCall> Matcher::open_calls(const std::vector<int>& ranks) const {
  std::vector<OpenCall> open;
  for (const int rank : ranks) {
    const Entry* earliest = nullptr;
    for (const auto& [key, entry] : table_) {
      if (entry.announcements[rank].empty()) continue;
      if (!earliest || entry.arrival < earliest->arrival) earliest = &entry;
    }
    if (!earliest) continue;
    const Announcement call = read_announcement(earliest->announcements[rank]);
    open.push_back(
        {rank, std::optional<std::string>(name_in(call.key)), std::string(call.signature)});
  }
  return open;
}

std::vector<OperationPtr> Matcher::take_unmatched() {
  std::vector<OperationPtr> operations = std::exchange(announced_, {});
  if (own_join_) operations.push_back(std::exchange(own_join_, nullptr));
  for (auto& [key, entry] : table_) {
    if (entry.own) operations.push_back(std::move(entry.own));
    for (Repeat& repeat : entry.repeats) {
      if (repeat.own) operations.push_back(std::move(repeat.own));
    }
  }
  table_.clear();
  return operations;
}

}  // namespace ringreduce
