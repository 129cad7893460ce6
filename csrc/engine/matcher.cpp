#include "engine/matcher.h"

#include "engine/wire.h"

namespace ringreduce {
namespace {

constexpr size_t kSpareEntries = 64;

Call read_call(Reader& reader) {
  return {reader.text(), reader.text(), reader.text(), reader.text()};  // braces fix the order
}

}  // namespace

void announce(const Operation& operation, bool with_payload, std::string& message) {
  put_text(message, operation.key);
  put_text(message, operation.signature);
  std::string rows;
  for (const Gathered& gathered : operation.gathered) put_number(rows, gathered.rows);
  put_text(message, rows);
  put_number(message, with_payload ? operation.bytes : 0);
  if (!with_payload) return;
  for (const Tensor& tensor : operation.tensors) {
    if (tensor.count > 0)
      message.append(reinterpret_cast<const char*>(tensor.input), tensor.bytes());
  }
}

void Matcher::add_round(const std::vector<std::string_view>& messages,
                        const std::vector<OperationPtr>& own) {
  if (table_.empty() && in_step(messages)) return on_match_(own[0], calls_);
  for (int rank = 0; rank < size_; ++rank) {
    Reader reader(messages[rank]);
    for (size_t index = 0; !reader.empty(); ++index) {
      const std::string_view from_here = reader.rest();
      const std::string_view key = read_call(reader).key;
      add(rank, key, from_here.substr(0, from_here.size() - reader.rest().size()),
          rank == rank_ ? own[index] : nullptr);
    }
  }
}

// The usual round of blocking calls, in which all ranks announce one and the same operation.
bool Matcher::in_step(const std::vector<std::string_view>& messages) {
  for (int rank = 0; rank < size_; ++rank) {
    Reader reader(messages[rank]);
    if (reader.empty()) return false;
    calls_[rank] = read_call(reader);
    if (!reader.empty() || calls_[rank].key != calls_[0].key) return false;
  }
  return true;
}

void Matcher::add(int rank, std::string_view key, std::string_view announcement, OperationPtr own) {
  const auto position = entry_for(key);
  Entry& entry = position->second;
  if (!entry.announcements[rank].empty()) {
    return entry.repeats.push_back({rank, std::string(announcement), std::move(own)});
  }
  entry.announcements[rank] = announcement;
  if (own) entry.own = std::move(own);
  if (++entry.announced == size_) match(position);
}

Matcher::Table::iterator Matcher::entry_for(std::string_view key) {
  key_ = key;
  if (const auto found = table_.find(key_); found != table_.end()) return found;
  if (spare_entries_.empty()) {
    return table_.emplace(key_, Entry{std::vector<std::string>(size_), 0, nullptr, {}}).first;
  }
  Table::node_type node = std::move(spare_entries_.back());
  spare_entries_.pop_back();
  node.key() = key_;
  return table_.insert(std::move(node)).position;
}

void Matcher::match(Table::iterator position) {
  Entry& entry = position->second;
  for (int rank = 0; rank < size_; ++rank) {
    Reader reader(entry.announcements[rank]);
    calls_[rank] = read_call(reader);
  }
  on_match_(entry.own, calls_);

  std::vector<Repeat> repeats = std::move(entry.repeats);
  for (std::string& announcement : entry.announcements) announcement.clear();
  entry.announced = 0;
  entry.own = nullptr;
  Table::node_type node = table_.extract(position);
  if (spare_entries_.size() < kSpareEntries) spare_entries_.push_back(std::move(node));
  for (Repeat& repeat : repeats) {
    add(repeat.rank, Reader(repeat.announcement).text(), repeat.announcement,
        std::move(repeat.own));
  }
}

std::vector<int> Matcher::missing_ranks(const Operation& operation) const {
  std::vector<int> missing;
  const auto found = table_.find(operation.key);
  if (found == table_.end()) return missing;
  for (int rank = 0; rank < size_; ++rank) {
    if (found->second.announcements[rank].empty()) missing.push_back(rank);
  }
  return missing;
}

std::vector<OperationPtr> Matcher::take_unmatched() {
  std::vector<OperationPtr> operations;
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
