#include "ring/reduction.h"

namespace ringreduce {

Reduction::Reduction(DType dtype, Op op, int size, bool round_once)
    : size_(size), average_(op == Op::kAverage), element_bytes_(info(dtype).bytes) {
  // Two ranks round once anyway, and Min and Max never round.
  const bool wide = round_once && size > 2 && op != Op::kMin && op != Op::kMax;
  running_mean_ = is_half(dtype) && !wide;
  kernels_ = best_instruction_set().kernels(dtype, op, wide);
  if (average_ && dtype == DType::kBFloat16) make_headroom(size);
}

Reduction Reduction::within_host(DType dtype, Op op, int size) {
  return {dtype, op == Op::kAverage && !is_half(dtype) ? Op::kSum : op, size, true};
}

Reduction Reduction::across(const Hosts& hosts, DType dtype, Op op) {
  Reduction reduction(dtype, op, hosts.count(), false);
  reduction.hosts_ = &hosts;
  if (reduction.headroom_ < 1) reduction.make_headroom(hosts.size());
  return reduction;
}

// bfloat16 has float32's range, so its sum could overflow. Scaling by a power of two is exact,
// even for its subnormals, since float32 has 16 more bits.
void Reduction::make_headroom(int ranks) {
  while (headroom_ * ranks > 1) headroom_ /= 2;
}

Weights Reduction::weights(int segment, int position) const {
  Weights weights;
  if (!average_) return weights;
  const int before = hosts_ ? hosts_->ranks_in(segment, position) : position;
  const int ranks = hosts_ ? hosts_->ranks_in(segment, position + 1) : position + 1;
  weights.input = headroom_;
  if (running_mean_) {
    weights.partial = before * headroom_;
    weights.input *= ranks - before;
  }
  if (running_mean_ || position + 1 == size_) {
    weights.divisor = ranks * headroom_;
    weights.divisor_is_power_of_two = (ranks & (ranks - 1)) == 0;
  }
  return weights;
}

void Reduction::apply(int segment, int position, const std::byte* input, std::byte* partial,
                      std::byte* output, size_t count) const {
  const Kernel kernel = position == 0          ? kernels_.start
                        : position < size_ - 1 ? kernels_.fold
                                               : kernels_.finish;
  kernel(input, partial, output, count, weights(segment, position));
}

}  // namespace ringreduce
