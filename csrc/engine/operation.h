// One rank's part in one collective call.
#pragma once

#include <atomic>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/types.h"

namespace ringreduce {

enum class Kind : uint8_t { kAllreduce, kBroadcast, kAllgather, kBarrier, kLeave };
const char* name_of(Kind kind);

// What every rank must agree on, apart from the tensors.
struct Request {
  Kind kind;
  Op op = Op::kSum;
  int root = 0;
  std::string_view detail = {};  // any further condition, in words for the error message
  bool refused = false;          // this rank rejected its own arguments; `detail` says why
};

// A signature is a request and its tensors' types and shapes, encoded. Ranks compare the bytes.
struct Signature {
  struct TensorType {
    DType dtype;
    std::vector<size_t> shape;  // without the first dimension where ranks may differ in it
  };

  explicit Signature(std::string_view encoded);

  Request request;
  std::vector<TensorType> tensors;
};

struct Tensor {
  const std::byte* input;
  std::byte* output;
  size_t count;
  DType dtype;

  size_t bytes() const { return count * info(dtype).bytes; }
};

// An allgather's result, whose size is known only once the ranks have been matched.
struct Gathered {
  struct Free {
    void operator()(std::byte* data) const { std::free(data); }
  };

  size_t rows;  // this rank's
  size_t row_bytes;
  std::vector<size_t> row_offsets;  // where each rank's rows start, then the total
  std::unique_ptr<std::byte, Free> data;
};

enum class Status : uint8_t { kPending, kDone, kMismatch, kRankLost, kFailed };

// The tensors' memory must stay valid until the status is no longer kPending.
class Operation {
 public:
  Operation(const Request& request, std::optional<std::string_view> name);

  void add_tensor(const void* input, void* output, DType dtype, const intptr_t* shape, int ndim);

  Status status() const { return status_.load(std::memory_order_acquire); }
  bool pending() const { return status() == Status::kPending; }
  void finish(Status status) { status_.store(status, std::memory_order_release); }

  const Kind kind;
  const Op op;
  const int root;
  std::string key;  // what it is matched by; the engine numbers an unnamed one
  std::string signature;
  std::vector<Tensor> tensors;
  std::vector<Gathered> gathered;
  size_t bytes = 0;  // of all inputs

  // Why it did not succeed, by status.
  std::vector<std::string> signatures_by_rank;  // kMismatch
  std::vector<int> lost_ranks;                  // kRankLost
  std::string failure;                          // kFailed

 private:
  std::atomic<Status> status_{Status::kPending};
};

using OperationPtr = std::shared_ptr<Operation>;

std::string unnamed_key(uint64_t number);

}  // namespace ringreduce
