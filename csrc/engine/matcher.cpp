#include "engine/matcher.h"

#include "engine/wire.h"

namespace ringreduce {
namespace {

constexpr size_t kSpareEntries = 64;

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

void Matcher::add(int rank, std::string_view message, const std::vector<OperationPtr>* own) {
  Reader reader(message);
  for (size_t index = 0; !reader.empty(); ++index) {
    key_ = reader.text();
    call_.announced = true;
    call_.signature = reader.text();
    call_.rows = reader.text();
    call_.payload = reader.text();
    add_call(rank, own ? (*own)[index] : nullptr);
  }
}

Matcher::Table::iterator Matcher::entry_for_key() {
  if (const auto found = table_.find(key_); found != table_.end()) return found;
  if (spare_entries_.empty()) {
    return table_.emplace(key_, Entry{std::vector<Call>(size_), 0, nullptr, {}}).first;
  }
  Table::node_type node = std::move(spare_entries_.back());
  spare_entries_.pop_back();
  node.key() = key_;
  return table_.insert(std::move(node)).position;
}

// Files call_ under key_.
void Matcher::add_call(int rank, OperationPtr own) {
  const auto position = entry_for_key();
  Entry& entry = position->second;
  if (entry.calls[rank].announced) return entry.repeats.push_back({rank, call_, std::move(own)});
  std::swap(entry.calls[rank], call_);
  if (own) entry.own = std::move(own);
  if (++entry.announced < size_) return;

  on_match_(entry.own, entry.calls);

  std::vector<Repeat> repeats = std::move(entry.repeats);
  for (Call& call : entry.calls) call.announced = false;
  entry.announced = 0;
  entry.own = nullptr;
  Table::node_type node = table_.extract(position);
  if (spare_entries_.size() < kSpareEntries) spare_entries_.push_back(std::move(node));
  for (Repeat& repeat : repeats) {
    call_ = std::move(repeat.call);
    add_call(repeat.rank, std::move(repeat.own));
  }
}

std::vector<int> Matcher::missing_ranks(const Operation& operation) const {
  std::vector<int> missing;
  const auto found = table_.find(operation.key);
  if (found == table_.end()) return missing;
  for (int rank = 0; rank < size_; ++rank) {
    if (!found->second.calls[rank].announced) missing.push_back(rank);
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
