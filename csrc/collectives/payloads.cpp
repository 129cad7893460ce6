#include "collectives/payloads.h"

#include "collectives/choose.h"
#include "operations/wire.h"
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
  if (operation.kind == Kind::kAlltoall) return try_alltoall(operation, by_rank);
  for (int rank = 0; rank < hosts_.size(); ++rank) {
    const size_t given = reduces(operation.kind) ? operation.bytes : operation.bytes_from(rank);
    if (by_rank[rank].payload.size() != given) return false;
    next_[rank] = reinterpret_cast<const std::byte*>(by_rank[rank].payload.data());
  }
  if (reduces(operation.kind)) {
    operation.kind == Kind::kAllreduce ? reduce(operation) : scatter(operation);
    return true;
  }
  for (size_t index = 0; index < operation.tensors.size(); ++index) {
    const std::byte* input = operation.tensors[index].input;
    for (int rank = 0; rank < hosts_.size(); ++rank) {
      const auto [output, bytes] = operation.contribution_of(rank, index);
      // Reading its own note back would be slow, since other cores are reading that.
      const std::byte* from = rank == rank_ ? input : next_[rank];
      if (from != output) isa_.copy(from, output, bytes);
      next_[rank] += bytes;
    }
  }
  return true;
}

void Payloads::reduce(const Operation& operation) {
  for (const Tensor& tensor : operation.tensors) {
    if (hosts_.count() == 1) {
      const Reduction how(tensor.dtype, operation.op, hosts_.size(), bulletin_ != nullptr);
      posted_.add(how, tensor, {0, tensor.count});
      continue;
    }
    reduce_in_two_levels(tensor.dtype, operation.op, tensor.output, tensor.count);
    for (const std::byte*& next : next_) next += tensor.bytes();
  }
  if (operation.tensors.size() == 1) next_[rank_] = operation.tensors[0].input;
  const bool shares = bulletin_ && !has_shared_ && shares_work(operation.bytes, hosts_.size());
  has_shared_ |= shares;
  posted_.run(next_, shares ? bulletin_ : nullptr);
}

// This adds in the order of flat_ring.cpp, in which a share ends at its owner.
void Payloads::scatter(const Operation& operation) {
  const StandardFloatMode float_mode;
  const int size = hosts_.size(), first = (hosts_.place_of(rank_) + 1) % size;
  for (size_t index = 0, offset = 0; index < operation.tensors.size(); ++index) {
    const Tensor& tensor = operation.tensors[index];
    const ResultRows& rows = operation.rows[index];
    const Reduction how(tensor.dtype, operation.op, size, bulletin_ != nullptr);
    const Range share = segment_of(rows.in_input, rank_, size);
    const size_t count = share.count * rows.bytes_each / how.element_bytes();
    scratch_.resize(std::max(scratch_.size(), count * how.partial_bytes()));
    for (int position = 0; position < size && count > 0; ++position) {
      const int rank = hosts_.in_order()[(first + position) % size];
      const std::byte* input = rank == rank_ ? tensor.input : next_[rank] + offset;
      how.apply(first, position, input + share.first * rows.bytes_each, scratch_.data(),
                rows.start_of(0), count);
    }
    offset += tensor.bytes();
  }
}

bool Payloads::try_alltoall(const Operation& operation, const std::vector<Announcement>& by_rank) {
  const size_t bytes_each = operation.rows[0].bytes_each;
  for (int sender = 0; sender < hosts_.size(); ++sender) {
    const std::string_view payload = by_rank[sender].payload;
    Reader splits(by_rank[sender].rows);
    size_t sent = 0;
    for (int receiver = 0; receiver < hosts_.size() && !splits.empty(); ++receiver) {
      if (receiver == rank_ && sent <= payload.size()) {
        const auto* posted = reinterpret_cast<const std::byte*>(payload.data());
        next_[sender] = (sender == rank_ ? operation.tensors[0].input : posted) + sent;
      }
      sent += splits.number() * bytes_each;
    }
    if (sent != payload.size()) return false;
  }
  for (int sender = 0; sender < hosts_.size(); ++sender) {
    const auto [output, bytes] = operation.contribution_of(sender, 0);
    isa_.copy(next_[sender], output, bytes);
  }
  return true;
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
