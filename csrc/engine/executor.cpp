#include "engine/executor.h"

#include <utility>

#include "operations/wire.h"
#include "ring/reduction.h"

namespace ringreduce {
namespace {

// Fusing costs no memory, but an operation is not done until its whole batch is.
constexpr size_t kBatchBytes = 4 << 20;
constexpr size_t kLargestPayloadOfSharedArray = 8 << 10;  // A larger one is quicker where it lies.

std::unique_ptr<Collective> make_collective(Algorithm algorithm, const Transport& transport,
                                            const Layout& layout) {
  switch (algorithm) {
    case Algorithm::kFlatRing:
      return make_flat_ring(transport);
    case Algorithm::kTwoLevelRing:
      return make_two_level_ring(transport);
    case Algorithm::kTwoLevelSteps:
      return make_two_level_steps(transport);
    case Algorithm::kTwoLevelScatter:
      return make_two_level_scatter(transport);
    case Algorithm::kTwoLevelSpread:
      return make_two_level_spread(transport);
    case Algorithm::kAdasum:
      return make_adasum(transport);
    case Algorithm::kStaged:
      return make_staged(transport);
    case Algorithm::kPairwise:
      return make_pairwise(transport, layout.smallest_read);
    case Algorithm::kDirect:
      return make_direct(transport);
  }
  return nullptr;
}

size_t smallest_read(const Transport& transport, bool crowded) {
  if (!transport.data->can_read_peers()) return kNoReads;
  return hands_over_quickly() && !crowded ? kSmallestReadIfQuick : kSmallestRead;
}

Layout layout_of(const Transport& transport, bool crowded) {
  const Hosts& hosts = transport.hosts;
  Layout layout{hosts.size(), hosts.count(), transport.shared_memory,
                transport.shared_memory && crowded, smallest_read(transport, crowded)};
  layout.equal_hosts = hosts.fewest_ranks() * hosts.count() == hosts.size();
  return layout;
}

// Reads how many rows of the next tensor a source sends this rank. A joined rank sends none.
size_t next_rows_from(Reader& announced, Kind kind, int rank) {
  for (int earlier = 0; kind == Kind::kAlltoall && earlier < rank; ++earlier) announced.number();
  return announced.empty() ? 0 : announced.number();
}

void allocate_results(Operation& operation) {
  for (size_t index = 0; index < operation.rows.size(); ++index) {
    ResultRows& rows = operation.rows[index];
    if (rows.fits_places()) continue;
    rows.places.clear();
    rows.result =
        allocate_buffer(rows.offsets.back() * rows.bytes_each, operation.tensors[index].input);
  }
}

// Has every rank announced an allreduce on the same part of the same shared arrays?
bool lies_in_shared_arrays(const Operation& operation, const std::vector<Announcement>& calls) {
  const auto is_there = [&](const Announcement& call) { return call.rows == calls[0].rows; };
  return operation.kind == Kind::kAllreduce && !calls[0].rows.empty() &&
         std::all_of(calls.begin(), calls.end(), is_there);
}

}  // namespace

void count_result_rows(Operation& operation, const std::vector<Announcement>& calls, int rank) {
  for (ResultRows& rows : operation.rows) rows.offsets.assign(1, 0);
  if (operation.kind == Kind::kReducescatter) {
    const int size = static_cast<int>(calls.size());
    for (ResultRows& rows : operation.rows) {
      rows.offsets.push_back(segment_of(rows.in_input, rank, size).count);
    }
  } else {
    for (const Announcement& call : calls) {
      Reader announced(call.rows);
      for (ResultRows& rows : operation.rows) {
        rows.offsets.push_back(rows.offsets.back() +
                               next_rows_from(announced, operation.kind, rank));
      }
    }
  }
}

std::vector<size_t> find_bad_split(const std::vector<Announcement>& calls) {
  std::vector<Reader> senders;
  for (const Announcement& call : calls) senders.emplace_back(call.rows);
  for (size_t receiver = 0; receiver < calls.size(); ++receiver) {
    Reader expected(calls[receiver].rows);
    for (size_t skipped = 0; skipped < calls.size(); ++skipped) expected.number();
    for (size_t sender = 0; sender < calls.size(); ++sender) {
      const size_t sent = senders[sender].number(), wanted = expected.number();
      if (sent != wanted) return {sender, receiver, sent, wanted};
    }
  }
  return {};
}

Executor::Executor(const Transport& transport, bool crowded, Listener on_done)
    : transport_(transport),
      layout_(layout_of(transport, crowded)),
      on_done_(std::move(on_done)),
      payloads_(transport) {}

bool Executor::wants_payload(const Operation& operation) const {
  if (operation.on_gpu || operation.op == Op::kAdasum) return false;
  if (operation.kind == Kind::kBroadcast && operation.root != transport_.data->rank()) return false;
  if (!operation.location.empty() && operation.bytes > kLargestPayloadOfSharedArray) return false;
  return travels_as_payload(operation.kind, operation.bytes, layout_);
}

void Executor::add(const OperationPtr& operation, const std::vector<Announcement>& calls) {
  if (changes_rows(operation->kind)) {
    count_result_rows(*operation, calls, transport_.data->rank());
    allocate_results(*operation);
  }
  const bool waits_for_transfers = operation->kind == Kind::kBarrier && !idle();
  if (layout_.ranks == 1) {
    for (size_t index = 0; index < operation->tensors.size(); ++index) {
      const auto [output, bytes] = operation->contribution_of(0, index);
      const std::byte* input = operation->tensors[index].input;
      if (input != output) std::copy_n(input, bytes, output);
    }
  } else if (waits_for_transfers || !payloads_.try_finish(*operation, calls)) {
    return enqueue(operation, lies_in_shared_arrays(*operation, calls));
  }
  on_done_(*operation);
}

void Executor::enqueue(OperationPtr operation, bool in_shared_arrays) {
  if (!batch_open_ || queue_.back().batch[0]->kind != operation->kind ||
      (queue_.back().batch[0]->op == Op::kAdasum) != (operation->op == Op::kAdasum) ||
      queue_.back().in_shared_arrays != in_shared_arrays ||
      queue_.back().bytes + operation->bytes > kBatchBytes) {
    queue_.emplace_back().in_shared_arrays = in_shared_arrays;
  }
  // All ranks must build the same batches, so only sizes that are equal everywhere may add up.
  batch_open_ = !is_uneven(operation->kind);
  queue_.back().bytes += operation->bytes;
  queue_.back().batch.push_back(std::move(operation));
}

Collective& Executor::collective_for(const Queued& queued) {
  const Operation& first = *queued.batch[0];
  Layout layout = layout_;
  if (queued.batch.size() > 1 || first.tensors.size() != 1) layout.data = Layout::kManyTensors;
  if (queued.in_shared_arrays) layout.data = Layout::kSharedArrays;
  size_t most = is_uneven(first.kind) ? 0 : queued.bytes;
  for (int rank = 0; first.kind == Kind::kAllgather && rank < layout.ranks; ++rank) {
    most = std::max(most, first.bytes_from(rank));
  }
  const Algorithm algorithm =
      first.op == Op::kAdasum ? Algorithm::kAdasum : choose(first.kind, most, layout);
  std::unique_ptr<Collective>& collective = collectives_[static_cast<int>(algorithm)];
  if (!collective) collective = make_collective(algorithm, transport_, layout_);
  return *collective;
}

bool Executor::advance() {
  if (queue_.empty()) return false;
  Queued& queued = queue_.front();
  if (!running_) (running_ = &collective_for(queued))->start(queued.batch);
  if (!running_->advance()) return false;
  ++steps_;
  if (!running_->done()) return true;
  if (std::exchange(running_, nullptr)->declined()) {
    queued.in_shared_arrays = false;
  } else {
    for (const OperationPtr& operation : queued.batch) on_done_(*operation);
    queue_.pop_front();
  }
  return true;
}

bool Executor::holds(const Operation& operation) const {
  for (const Queued& queued : queue_) {
    for (const OperationPtr& each : queued.batch) {
      if (each.get() == &operation) return true;
    }
  }
  return false;
}

std::vector<OperationPtr> Executor::take_unfinished() {
  std::vector<OperationPtr> operations;
  for (const Queued& queued : std::exchange(queue_, {})) {
    operations.insert(operations.end(), queued.batch.begin(), queued.batch.end());
  }
  return operations;
}

}  // namespace ringreduce
