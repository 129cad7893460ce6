#include "engine/executor.h"

#include <cstring>

#include "engine/wire.h"

namespace ringreduce {
namespace {

// Fusing costs no memory, but an operation is not done until its whole batch is.
constexpr size_t kBatchBytes = 4 << 20;

// Up to this size it is quicker to send an operation's data to every rank than to go round the
// ring. A hop is dearer when it crosses a network or waits for a core.
size_t largest_payload(int size, bool cheap_hops) {
  constexpr size_t kToAllPeers = 64 << 10;
  return size == 1 ? 0 : std::min<size_t>(cheap_hops ? 2 << 10 : 8 << 10, kToAllPeers / (size - 1));
}

void copy_bytes(const std::byte* from, std::byte* to, size_t bytes) {
  if (bytes > 0 && from != to) std::memcpy(to, from, bytes);
}

// The rows that this rank gets from one source, for each tensor in turn. A joined rank sends none.
size_t next_rows_from(Reader& announced, Kind kind, int rank) {
  for (int earlier = 0; kind == Kind::kAlltoall && earlier < rank; ++earlier) announced.number();
  return announced.empty() ? 0 : announced.number();
}

void allocate_results(Operation& operation) {
  for (size_t index = 0; index < operation.rows.size(); ++index) {
    Rows& rows = operation.rows[index];
    rows.result =
        allocate_buffer(rows.offsets.back() * rows.bytes_each, operation.tensors[index].input);
  }
}

// The others send different data to each rank, which a payload for all would not suit.
bool travels_as_payload(Kind kind) {
  return kind != Kind::kReducescatter && kind != Kind::kAlltoall;
}

// Has every rank announced an allreduce on the same part of the same shared arrays?
bool goes_direct(const Operation& operation, const std::vector<Call>& calls) {
  const auto is_there = [&](const Call& call) { return call.rows == calls[0].rows; };
  return operation.kind == Kind::kAllreduce && !calls[0].rows.empty() &&
         std::all_of(calls.begin(), calls.end(), is_there);
}

struct Block {
  std::byte* output;
  size_t bytes;
};

// What `origin` contributes to one tensor, and where that goes if it is only copied.
Block block_from(int origin, const Operation& operation, size_t index) {
  if (changes_rows(operation.kind)) {
    const Rows& rows = operation.rows[index];
    const size_t first = rows.offsets[origin], end = rows.offsets[origin + 1];
    return {rows.result.get() + first * rows.bytes_each, (end - first) * rows.bytes_each};
  }
  const Tensor& tensor = operation.tensors[index];
  const bool silent = operation.kind == Kind::kBroadcast && origin != operation.root;
  return {tensor.output, silent ? 0 : tensor.bytes()};
}

}  // namespace

void count_result_rows(Operation& operation, const std::vector<Call>& calls, int rank) {
  for (Rows& rows : operation.rows) rows.offsets.assign(1, 0);
  if (operation.kind == Kind::kReducescatter) {
    const int size = static_cast<int>(calls.size());
    for (Rows& rows : operation.rows) {
      rows.offsets.push_back(segment_of(rows.in_input, rank, size).count);
    }
  } else {
    for (const Call& call : calls) {
      Reader announced(call.rows);
      for (Rows& rows : operation.rows) {
        rows.offsets.push_back(rows.offsets.back() +
                               next_rows_from(announced, operation.kind, rank));
      }
    }
  }
}

Executor::Executor(const Transport& transport, bool crowded, Listener on_done)
    : rank_(transport.data->rank()),
      size_(transport.data->size()),
      shared_memory_(transport.shared_memory),
      largest_payload_(largest_payload(size_, shared_memory_ && !crowded)),
      on_done_(std::move(on_done)),
      hosts_(transport.hosts),
      host_by_host_(transport.data, hosts_.in_order()),
      ring_(hosts_.count() > 1 ? host_by_host_ : *transport.data, shared_memory_ && size_ == 2),
      pairwise_(*transport.data),
      direct_(*transport.data),
      payloads_(size_) {
  if (hosts_.count() > 1) two_level_ring_.emplace(transport);
}

bool Executor::wants_payload(const Operation& operation) const {
  if (operation.on_gpu) return false;
  if (operation.kind == Kind::kBroadcast && operation.root != rank_) return false;
  return travels_as_payload(operation.kind) && operation.bytes <= largest_payload_;
}

Reduction Executor::reduction(const Operation& operation, const Tensor& tensor) const {
  return {tensor.dtype, operation.op, size_, shared_memory_};
}

void Executor::add(const OperationPtr& operation, const std::vector<Call>& calls) {
  if (changes_rows(operation->kind)) {
    count_result_rows(*operation, calls, rank_);
    allocate_results(*operation);
  }
  if (size_ == 1) {
    for (size_t index = 0; index < operation->tensors.size(); ++index) {
      const Block block = block_from(0, *operation, index);
      copy_bytes(operation->tensors[index].input, block.output, block.bytes);
    }
  } else if (!try_finish_from_payloads(*operation, calls)) {
    return enqueue(operation, goes_direct(*operation, calls));
  }
  on_done_(*operation);
}

bool Executor::try_finish_from_payloads(Operation& operation, const std::vector<Call>& calls) {
  // A barrier also waits for the transfers before it.
  if (!travels_as_payload(operation.kind) || (operation.kind == Kind::kBarrier && !idle())) {
    return false;
  }
  const size_t tensor_count = operation.tensors.size();
  for (int rank = 0; rank < size_; ++rank) {
    size_t due = 0;
    for (size_t index = 0; index < tensor_count; ++index) {
      due += block_from(rank, operation, index).bytes;
    }
    if (calls[rank].payload.size() != due) return false;
    payloads_[rank] = reinterpret_cast<const std::byte*>(calls[rank].payload.data());
  }
  for (size_t index = 0; index < tensor_count; ++index) {
    const Tensor& tensor = operation.tensors[index];
    if (operation.kind == Kind::kAllreduce && two_level_ring_) {
      two_level_ring_->reduce_locally(tensor.dtype, operation.op, payloads_.data(), tensor.output,
                                      tensor.count);
    } else if (operation.kind == Kind::kAllreduce) {
      const Reduction how = reduction(operation, tensor);
      scratch_.resize(std::max(scratch_.size(), tensor.count * how.partial_bytes()));
      reduce_locally(how, payloads_.data(), size_, scratch_.data(), tensor.output, tensor.count);
    }
    for (int rank = 0; rank < size_; ++rank) {
      const Block block = block_from(rank, operation, index);
      if (operation.kind != Kind::kAllreduce)
        copy_bytes(payloads_[rank], block.output, block.bytes);
      payloads_[rank] += block.bytes;
    }
  }
  return true;
}

void Executor::enqueue(OperationPtr operation, bool direct) {
  // Only these have the same size on every rank, which an equal decision needs.
  const bool fusible = !is_uneven(operation->kind);
  if (!batch_open_ || batches_.back().operations[0]->kind != operation->kind ||
      batches_.back().direct != direct || batches_.back().bytes + operation->bytes > kBatchBytes) {
    batches_.emplace_back().direct = direct;
  }
  batch_open_ = fusible;
  batches_.back().bytes += operation->bytes;
  batches_.back().operations.push_back(std::move(operation));
}

void Executor::add_to_ring(const Operation& operation) {
  for (size_t index = 0; index < operation.tensors.size(); ++index) {
    const Tensor& tensor = operation.tensors[index];
    if (operation.kind == Kind::kAllreduce) {
      ring_.add_reduction(reduction(operation, tensor), tensor.input, tensor.output, tensor.count);
    } else if (operation.kind == Kind::kReducescatter) {
      add_scatter_to_ring(operation, index);
    } else {
      for (int origin = 0; origin < size_; ++origin) {
        const Block block = block_from(origin, operation, index);
        ring_.add_spread(hosts_.place_of(origin), tensor.input, block.output, block.bytes);
      }
    }
  }
}

void Executor::add_scatter_to_ring(const Operation& operation, size_t index) {
  const Tensor& tensor = operation.tensors[index];
  const Rows& rows = operation.rows[index];
  const Reduction how = reduction(operation, tensor);
  for (int owner = 0; owner < size_; ++owner) {
    const Range share = segment_of(rows.in_input, owner, size_);
    ring_.add_scatter(how, hosts_.place_of(owner), tensor.input + share.first * rows.bytes_each,
                      rows.result.get(), share.count * rows.bytes_each / how.element_bytes());
  }
}

bool Executor::goes_pairwise(const Operation& operation) const {
  if (operation.kind == Kind::kAlltoall) return true;
  // The ring's two copies win only between cores that share a cache, and are twice as slow if not.
  if (reduces(operation.kind) || operation.tensors.size() != 1) return false;
  for (int origin = 0; origin < size_; ++origin) {
    if (pairwise_.offers(block_from(origin, operation, 0).bytes)) return true;
  }
  return false;
}

void Executor::start_direct(const Batch& batch) {
  const auto detached = [](const OperationPtr& operation) { return operation->location.empty(); };
  if (std::any_of(batch.operations.begin(), batch.operations.end(), detached)) {
    return direct_.start(false);
  }
  for (const OperationPtr& operation : batch.operations) {
    for (const Tensor& tensor : operation->tensors) {
      direct_.add_reduction(reduction(*operation, tensor), tensor.output, tensor.stride,
                            tensor.count);
    }
  }
  direct_.start(true);
}

void Executor::start(const Batch& batch) {
  if (batch.direct) return start_direct(batch);
  const Operation& first = *batch.operations[0];
  if (first.kind == Kind::kAllreduce && two_level_ring_) {
    for (const OperationPtr& operation : batch.operations) {
      for (const Tensor& tensor : operation->tensors) {
        two_level_ring_->add_reduction(tensor.dtype, operation->op, tensor.input, tensor.output,
                                       tensor.count, tensor.narrowed);
      }
    }
    return two_level_ring_->start();
  }
  if (batch.operations.size() > 1 || !goes_pairwise(first)) {
    for (const OperationPtr& operation : batch.operations) add_to_ring(*operation);
    return ring_.start();
  }
  const std::byte* input = first.tensors[0].input;
  for (int peer = 0; peer < size_; ++peer) {
    const bool split = first.kind == Kind::kAlltoall;
    const size_t bytes =
        split ? first.splits[peer] * first.rows[0].bytes_each : block_from(rank_, first, 0).bytes;
    const Block block = block_from(peer, first, 0);
    pairwise_.set_blocks(peer, input, bytes, block.output, block.bytes);
    if (split) input += bytes;
  }
  pairwise_.start();
}

bool Executor::transferring() const {
  return !ring_.done() || !pairwise_.done() || !direct_.done() ||
         (two_level_ring_ && !two_level_ring_->done());
}

bool Executor::advance_transfer() {
  if (!ring_.done()) return ring_.advance();
  if (!direct_.done()) return direct_.advance();
  return pairwise_.done() ? two_level_ring_->advance() : pairwise_.advance();
}

bool Executor::advance() {
  if (batches_.empty()) return false;
  Batch& batch = batches_.front();
  if (!transferring()) start(batch);
  if (!advance_transfer()) return false;
  ++steps_;
  if (transferring()) return true;
  if (batch.direct && !direct_.all_were_able()) {
    batch.direct = false;  // the ring takes it next
  } else {
    for (const OperationPtr& operation : batch.operations) on_done_(*operation);
    batches_.pop_front();
  }
  return true;
}

bool Executor::holds(const Operation& operation) const {
  for (const Batch& batch : batches_) {
    for (const OperationPtr& queued : batch.operations) {
      if (queued.get() == &operation) return true;
    }
  }
  return false;
}

std::vector<OperationPtr> Executor::take_unfinished() {
  std::vector<OperationPtr> operations;
  for (Batch& batch : batches_) {
    operations.insert(operations.end(), batch.operations.begin(), batch.operations.end());
  }
  batches_.clear();
  return operations;
}

}  // namespace ringreduce
