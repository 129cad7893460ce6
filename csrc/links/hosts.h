// Which ranks share a host.
#pragma once

#include <vector>

namespace ringreduce {

// Hosts are numbered in the order of their lowest ranks, and a host's ranks are listed in order.
class Hosts {
 public:
  // Ranks with equal `labels` share a host.
  explicit Hosts(const std::vector<int>& labels);

  int count() const { return static_cast<int>(ranks_.size()); }
  int size() const { return static_cast<int>(host_of_.size()); }  // in ranks
  int host_of(int rank) const { return host_of_[rank]; }
  const std::vector<int>& ranks_on(int host) const { return ranks_[host]; }
  int fewest_ranks() const { return fewest_ranks_; }
  // Lists each host's rank with this local rank, which must be below fewest_ranks().
  std::vector<int> lane(int local_rank) const;

  // Counts the ranks on `hosts` consecutive hosts, starting at `first` and wrapping around.
  int ranks_in(int first, int hosts) const { return before_[first + hosts] - before_[first]; }

  // in_order() lists all ranks host by host, and place_of() is a rank's index in that list.
  const std::vector<int>& in_order() const { return in_order_; }
  int place_of(int rank) const { return place_of_[rank]; }
  int local_rank(int rank) const { return place_of_[rank] - before_[host_of_[rank]]; }

 private:
  std::vector<std::vector<int>> ranks_;
  std::vector<int> host_of_, place_of_, in_order_;
  std::vector<int> before_;  // This counts the ranks before each host, twice round the ring.
  int fewest_ranks_;
};

}  // namespace ringreduce
