// Reduces data of which every rank can see all ranks' copies, in the ring's order of addition.
//
// With a bulletin, ranks share the work. Each claims what it can, so that on a crowded host those
// that are running do it all. None waits for long: it does a late piece again by itself.
#pragma once

#include "links/bulletin.h"
#include "operations/operation.h"
#include "ring/reduction.h"

namespace ringreduce {

class PostedReduction {
 public:
  explicit PostedReduction(int size) : size_(size) {}

  // Adds the elements `part` of a tensor. In each rank's copy, they follow those added before.
  void add(const Reduction& how, const Tensor& tensor, Range part);
  size_t bytes() const { return bytes_; }

  // Writes the results, and forgets what was added. Pass a bulletin only once for each turn.
  void run(const std::vector<const std::byte*>& copies, Bulletin* sharing);

 private:
  struct Span {
    Reduction how;
    size_t count;  // in the whole tensor
    Range part;
    size_t offset;
    std::byte* output;
  };

  template <class Visit>
  void for_each_in(Range bytes, Visit visit) const;
  void reduce(const Span& span, Range elements, const std::vector<const std::byte*>& copies,
              std::byte* shared);

  const int size_;
  std::vector<Span> spans_;
  size_t bytes_ = 0;
  std::vector<bool> is_own_;
};

}  // namespace ringreduce
