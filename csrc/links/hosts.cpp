#include "links/hosts.h"

#include <algorithm>
#include <map>

namespace ringreduce {

Hosts::Hosts(const std::vector<int>& labels)
    : place_of_(labels.size()), before_{0}, fewest_ranks_(static_cast<int>(labels.size())) {
  std::map<int, int> numbers;
  for (const int label : labels) {
    const auto [entry, is_new] = numbers.emplace(label, count());
    if (is_new) ranks_.emplace_back();
    ranks_[entry->second].push_back(static_cast<int>(host_of_.size()));
    host_of_.push_back(entry->second);
  }
  for (const std::vector<int>& ranks : ranks_) {
    fewest_ranks_ = std::min(fewest_ranks_, static_cast<int>(ranks.size()));
    for (const int rank : ranks) {
      place_of_[rank] = static_cast<int>(in_order_.size());
      in_order_.push_back(rank);
    }
  }
  for (int host = 0; host < 2 * count(); ++host) {
    before_.push_back(before_.back() + static_cast<int>(ranks_[host % count()].size()));
  }
}

std::vector<int> Hosts::lane(int local_rank) const {
  std::vector<int> lane;
  for (const std::vector<int>& ranks : ranks_) lane.push_back(ranks[local_rank]);
  return lane;
}

}  // namespace ringreduce
