// The arithmetic of a reduction: which rank's value is added when, in what precision.
#pragma once

#include <algorithm>

#include "kernels/kernels.h"
#include "links/hosts.h"

namespace ringreduce {

struct Range {
  size_t first;
  size_t count;
};

// A tensor is cut into one segment for each rank. Segment s is reduced in the order s, s + 1, ...
// round the ring on every path, so its bits never depend on timing or on what it was fused with.
inline Range segment_of(size_t count, int segment, int size) {
  const size_t share = count / size, extra = count % size, index = segment;
  return {share * index + std::min(index, extra), share + (index < extra)};
}

class Reduction {
 public:
  // With `round_once`, 16-bit floats travel as float32; without, an average travels as a running
  // mean. can_reduce(dtype, op) must hold.
  Reduction(DType dtype, Op op, int size, bool round_once);

  // The two halves of a reduction over several hosts. In between, a host's share of an average is
  // its sum or, in 16 bits, its mean.
  static Reduction within_host(DType dtype, Op op, int size);
  static Reduction across(const Hosts& hosts, DType dtype, Op op);

  size_t element_bytes() const { return element_bytes_; }
  size_t partial_bytes() const { return kernels_.partial_bytes; }

  // Folds in the input of the rank at `position` in the segment's order. At the last position
  // `partial` and `output` both receive the result. There must be two ranks or more.
  void apply(int segment, int position, const std::byte* input, std::byte* partial,
             std::byte* output, size_t count) const;

 private:
  void make_headroom(int ranks);
  Weights weights(int segment, int position) const;

  int size_;
  bool average_;
  bool running_mean_;
  double headroom_ = 1;
  size_t element_bytes_;
  Kernels kernels_;
  const Hosts* hosts_ = nullptr;  // This is set if each input stands for a whole host.
};

}  // namespace ringreduce
