#include "engine/executor.h"

#include <sys/mman.h>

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

// Asks for huge pages as NumPy does: page faults would otherwise cost more than the transfer.
std::byte* allocate(size_t bytes) {
  constexpr uintptr_t kPage = 4096;
  void* data = std::malloc(std::max<size_t>(bytes, 1));
  if (!data) throw std::bad_alloc();
  if (bytes >= 4 << 20) {
    const uintptr_t skipped = -reinterpret_cast<uintptr_t>(data) % kPage;
    madvise(static_cast<char*>(data) + skipped, bytes - skipped, MADV_HUGEPAGE);
  }
  return static_cast<std::byte*>(data);
}

void allocate_gathered(Operation& operation, const std::vector<Call>& calls) {
  for (Gathered& gathered : operation.gathered) gathered.row_offsets.assign(1, 0);
  for (const Call& call : calls) {
    Reader rows(call.rows);
    for (Gathered& gathered : operation.gathered) {
      gathered.row_offsets.push_back(gathered.row_offsets.back() + rows.number());
    }
  }
  for (Gathered& gathered : operation.gathered) {
    gathered.data.reset(allocate(gathered.row_offsets.back() * gathered.row_bytes));
  }
}

struct Block {
  std::byte* output;
  size_t bytes;
};

// What `origin` contributes to one tensor, and where a broadcast or allgather puts that.
Block block_from(int origin, const Operation& operation, size_t index) {
  if (operation.kind == Kind::kAllgather) {
    const Gathered& gathered = operation.gathered[index];
    const size_t first = gathered.row_offsets[origin], end = gathered.row_offsets[origin + 1];
    return {gathered.data.get() + first * gathered.row_bytes, (end - first) * gathered.row_bytes};
  }
  const Tensor& tensor = operation.tensors[index];
  const bool silent = operation.kind == Kind::kBroadcast && origin != operation.root;
  return {tensor.output, silent ? 0 : tensor.bytes()};
}

}  // namespace

Executor::Executor(Link& link, bool shared_memory, bool crowded, Listener on_done)
    : rank_(link.rank()),
      size_(link.size()),
      shared_memory_(shared_memory),
      largest_payload_(largest_payload(size_, shared_memory && !crowded)),
      on_done_(std::move(on_done)),
      ring_(link),
      payloads_(size_) {}

bool Executor::wants_payload(const Operation& operation) const {
  if (operation.kind == Kind::kBroadcast && operation.root != rank_) return false;
  return operation.bytes <= largest_payload_;
}

Reduction Executor::reduction(const Operation& operation, const Tensor& tensor) const {
  return {tensor.dtype, operation.op, size_, shared_memory_};
}

void Executor::add(const OperationPtr& operation, const std::vector<Call>& calls) {
  if (operation->kind == Kind::kAllgather) allocate_gathered(*operation, calls);
  if (size_ == 1) {
    for (size_t index = 0; index < operation->tensors.size(); ++index) {
      const Block block = block_from(0, *operation, index);
      copy_bytes(operation->tensors[index].input, block.output, block.bytes);
    }
  } else if (!try_finish_from_payloads(*operation, calls)) {
    return enqueue(operation);
  }
  on_done_(*operation);
}

bool Executor::try_finish_from_payloads(Operation& operation, const std::vector<Call>& calls) {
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
    if (operation.kind == Kind::kAllreduce) {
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

void Executor::enqueue(OperationPtr operation) {
  // Only this kind has the same size on every rank, which an equal decision needs.
  const bool fusible = operation->kind == Kind::kAllreduce;
  if (!batch_open_ || !fusible || batches_.back().bytes + operation->bytes > kBatchBytes) {
    batches_.emplace_back();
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
      continue;
    }
    for (int origin = 0; origin < size_; ++origin) {
      const Block block = block_from(origin, operation, index);
      ring_.add_spread(origin, tensor.input, block.output, block.bytes);
    }
  }
}

bool Executor::advance() {
  if (batches_.empty()) return false;
  const Batch& batch = batches_.front();
  if (ring_.done()) {
    for (const OperationPtr& operation : batch.operations) add_to_ring(*operation);
    ring_.start();
  }
  if (!ring_.advance()) return false;
  ++steps_;
  if (ring_.done()) {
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
