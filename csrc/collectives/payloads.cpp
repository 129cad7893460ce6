#include "collectives/payloads.h"

#include "ring/reduction.h"

namespace ringreduce {
namespace {

// Computes the ring's result from every rank's input. `scratch` holds `count` partial results.
void reduce_locally(const Reduction& reduction, const std::byte* const* inputs, int size,
                    std::byte* scratch, std::byte* output, size_t count) {
  const StandardFloatMode float_mode;
  for (int segment = 0; segment < size; ++segment) {
    const Range range = segment_of(count, segment, size);
    if (range.count == 0) return;
    const size_t offset = range.first * reduction.element_bytes();
    for (int position = 0; position < size; ++position) {
      const std::byte* input = inputs[(segment + position) % size];
      reduction.apply(segment, position, input + offset, scratch, output + offset, range.count);
    }
  }
}

}  // namespace

bool Payloads::try_finish(Operation& operation, const std::vector<Announcement>& by_rank) {
  if (operation.kind == Kind::kReducescatter || operation.kind == Kind::kAlltoall) return false;
  for (int rank = 0; rank < hosts_.size(); ++rank) {
    if (by_rank[rank].payload.size() != operation.bytes_from(rank)) return false;
    next_[rank] = reinterpret_cast<const std::byte*>(by_rank[rank].payload.data());
  }
  const bool reducing = operation.kind == Kind::kAllreduce;
  for (size_t index = 0; index < operation.tensors.size(); ++index) {
    if (reducing) reduce(operation.tensors[index], operation.op);
    for (int rank = 0; rank < hosts_.size(); ++rank) {
      const auto [output, bytes] = operation.contribution_of(rank, index);
      if (!reducing) std::copy_n(next_[rank], bytes, output);
      next_[rank] += bytes;
    }
  }
  return true;
}

void Payloads::reduce(const Tensor& tensor, Op op) {
  if (hosts_.count() > 1)
    return reduce_in_two_levels(tensor.dtype, op, tensor.output, tensor.count);
  const Reduction how(tensor.dtype, op, hosts_.size(), shared_memory_);
  scratch_.resize(std::max(scratch_.size(), tensor.count * how.partial_bytes()));
  reduce_locally(how, next_.data(), hosts_.size(), scratch_.data(), tensor.output, tensor.count);
}

// This adds in the order of two_level_ring.cpp. A payload always fits into one of its blocks.
void Payloads::reduce_in_two_levels(DType dtype, Op op, std::byte* output, size_t count) {
  const StandardFloatMode float_mode;
  const size_t element_bytes = info(dtype).bytes, bytes = count * element_bytes;
  // The scratch holds each host's total, and then partial results, which can be twice as wide.
  scratch_.resize(std::max(scratch_.size(), (hosts_.count() + 2) * bytes));
  std::byte* partial = scratch_.data() + hosts_.count() * bytes;
  const int lanes = hosts_.fewest_ranks();
  std::vector<const std::byte*> totals(hosts_.count());
  for (int owner = 0; owner < lanes; ++owner) {
    const Range lane = segment_of(count, owner, lanes);
    if (lane.count == 0) return;
    const size_t offset = lane.first * element_bytes;
    for (int host = 0; host < hosts_.count(); ++host) {
      const std::vector<int>& ranks = hosts_.ranks_on(host);
      const int size = static_cast<int>(ranks.size()), first = (owner + 1) % size;
      std::byte* total = scratch_.data() + host * bytes;
      totals[host] = size == 1 ? next_[ranks[0]] + offset : total;
      if (size == 1) continue;
      const Reduction how = Reduction::within_host(dtype, op, size);
      for (int position = 0; position < size; ++position) {
        const std::byte* input = next_[ranks[(first + position) % size]] + offset;
        how.apply(first, position, input, partial, total, lane.count);
      }
    }
    reduce_locally(Reduction::across(hosts_, dtype, op), totals.data(), hosts_.count(), partial,
                   output + offset, lane.count);
  }
}

}  // namespace ringreduce
