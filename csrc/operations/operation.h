// One rank's part in one collective call.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/types.h"
#include "operations/buffer.h"

namespace ringreduce {

// ringreduce/core/groups/calls.py has the same list.
enum class Kind : uint8_t {
  kAllreduce,
  kBroadcast,
  kAllgather,
  kReducescatter,
  kAlltoall,
  kBarrier,
  kJoin,
  kLeave,
};
constexpr int kKindCount = static_cast<int>(Kind::kLeave) + 1;

constexpr bool reduces(Kind kind) {
  return kind == Kind::kAllreduce || kind == Kind::kReducescatter;
}
// May ranks pass different numbers of rows?
constexpr bool is_uneven(Kind kind) { return kind == Kind::kAllgather || kind == Kind::kAlltoall; }
// Has the result a different number of rows from the input?
constexpr bool changes_rows(Kind kind) { return is_uneven(kind) || kind == Kind::kReducescatter; }

// Why a rank will not take part in a call. After a bad name, nobody knows which call it meant.
enum class Refusal : uint8_t { kNone, kArguments, kName };

// What every rank must agree on, apart from the tensors.
struct Request {
  Kind kind;
  Op op = Op::kSum;
  int root = 0;
  bool joinable = false;  // It goes ahead without ranks that have joined.
  bool on_gpu = false;
  std::string_view terms = {};  // Further conditions, each by put_text. They are only compared.
  Refusal refusal = Refusal::kNone;
  std::string_view reason = {};  // This is the error that the refusing rank has raised.
};

// What one rank has told the others about one operation.
struct Announcement {
  std::string_view key;
  std::string_view signature;
  std::string_view rows;     // What may differ: first dimensions, splits, or its location.
  std::string_view payload;  // Its data, if that was small enough to travel along.
};

// A signature is a request and its tensors' types and shapes, encoded. Ranks compare the bytes.
struct Signature {
  struct TensorType {
    DType dtype;
    std::vector<intptr_t> shape;  // without the first dimension where ranks may differ in it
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
  // Its memory holds float32, which travels as the 16-bit `dtype`. Other ranks see no difference.
  // Only for an allreduce across hosts, of more than a payload.
  bool narrowed = false;
  size_t stride = 0;  // to the next rank's, if the operation has a location

  size_t bytes() const { return count * info(dtype).bytes; }
  size_t bytes_in_memory() const { return narrowed ? count * sizeof(float) : bytes(); }
};

// Where rows change, the result is allocated once the ranks have been matched.
struct ResultRows {
  size_t in_input;
  size_t bytes_each;
  std::vector<size_t> offsets = {};  // where each source's rows start in the result, then the total
  Buffer result = nullptr;
};

// The size of what one rank gives to one tensor, and where that goes if it is only copied.
struct Contribution {
  std::byte* output;
  size_t bytes;
};

enum class Status : uint8_t { kPending, kDone, kMismatch, kRankLost, kFailed };

// The tensors' memory must stay valid until the status is no longer kPending. Those of a GPU
// operation have none here, and it is kDone as soon as it has matched.
class Operation {
 public:
  Operation(const Request& request, std::optional<std::string_view> name);

  // What a rank that has joined contributes to others' operation: the identity, or no rows.
  static std::shared_ptr<Operation> stand_in(const Signature& signature);

  void add_tensor(const void* input, void* output, DType dtype, const intptr_t* shape, int ndim);

  // The ranks must have been matched.
  Contribution contribution_of(int rank, size_t tensor) const;
  size_t bytes_from(int rank) const;

  // Goes on with copies, so that the caller may have its memory back. Not once data is moving.
  void detach();

  Status status() const { return status_.load(std::memory_order_acquire); }
  bool pending() const { return status() == Status::kPending; }
  void finish(Status status) { status_.store(status, std::memory_order_release); }

  const Kind kind;
  const Op op;
  const int root;
  const bool refused;
  const bool on_gpu;
  const bool named;
  std::string key;  // what it is matched by; the matcher numbers an unnamed one
  std::string signature;
  std::vector<Tensor> tensors;
  std::vector<ResultRows> rows;  // for each tensor, where they change
  std::vector<size_t> splits;    // an alltoall's rows for each rank
  std::string location;          // of its tensors, if they all lie in shared arrays
  size_t bytes = 0;              // of all inputs
  int last_to_join = -1;         // a join's result; stays -1 if the rank was recalled
  int timeline_lane = -1;
  uint64_t gpu_token = 0;   // the caller's name for it; a stand-in has none
  uint64_t gpu_number = 0;  // counts the set's matched GPU operations, from 1

  // Why it did not succeed, by status.
  std::vector<std::string> signatures_by_rank;  // kMismatch
  std::vector<int> lost_ranks;                  // kRankLost
  std::string failure;                          // kFailed

 private:
  std::atomic<Status> status_{Status::kPending};
  std::vector<Buffer> own_memory_;
};

using OperationPtr = std::shared_ptr<Operation>;

// A key is a kind and a name, or a number. A join's has an empty name.
std::string unnamed_key(uint64_t number);
std::optional<uint64_t> number_in(std::string_view key);
std::optional<std::string_view> name_in(std::string_view key);
inline bool is_join(std::string_view key) { return key[0] == static_cast<char>(Kind::kJoin); }

}  // namespace ringreduce
