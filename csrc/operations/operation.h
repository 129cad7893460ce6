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
  kSend,
  kReceive,
};
constexpr int kKindCount = static_cast<int>(Kind::kReceive) + 1;

constexpr bool reduces(Kind kind) {
  return kind == Kind::kAllreduce || kind == Kind::kReducescatter;
}
constexpr bool is_for_two(Kind kind) { return kind == Kind::kSend || kind == Kind::kReceive; }
// May ranks pass different numbers of rows?
constexpr bool is_uneven(Kind kind) { return kind == Kind::kAllgather || kind == Kind::kAlltoall; }
// Has the result a different number of rows from the input?
constexpr bool changes_rows(Kind kind) { return is_uneven(kind) || kind == Kind::kReducescatter; }

// Why a rank will not take part in a call. If the name was bad, nobody knows which call it meant.
enum class Refusal : uint8_t { kNone, kArguments, kName };

// What every rank must agree on, apart from the tensors.
struct Request {
  Kind kind;
  Op op = Op::kSum;
  int root = 0;
  bool joinable = false;  // It goes ahead without ranks that have joined.
  bool on_gpu = false;
  std::string_view terms = {};  // These are strings, written by put_text and only compared.
  Refusal refusal = Refusal::kNone;
  std::string_view reason = {};  // This is the error that the refusing rank has raised.
};

// Calls are matched by *key*, which is a kind and a name, or else a number. A join's name is empty.
std::string unnamed_key(uint64_t number);
std::optional<uint64_t> number_in(std::string_view key);
std::optional<std::string_view> name_in(std::string_view key);
inline bool is_join(std::string_view key) { return key[0] == static_cast<char>(Kind::kJoin); }

// What one rank has told the others about one operation.
struct Announcement {
  std::string_view key;
  std::string_view signature;
  std::string_view rows;     // This holds its first dimensions, splits or location.
  std::string_view payload;  // This is its data, if that is small enough to send along.
};

// A signature is a request and its tensors' types and shapes, encoded. Ranks compare the bytes.
struct Signature {
  struct TensorType {
    DType dtype;
    std::vector<intptr_t> shape;  // It lacks the first dimension if ranks may differ in that.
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
  // If set, the memory holds float32, which travels as the 16-bit `dtype`. Other ranks see no
  // difference. Only an allreduce across hosts that is too large for a payload may set it.
  bool narrowed = false;
  size_t stride = 0;  // In a shared array, the next rank's tensor lies this many bytes on.

  size_t bytes() const { return count * info(dtype).bytes; }
  size_t bytes_in_memory() const { return narrowed ? count * sizeof(float) : bytes(); }
};

// The result for one tensor if changes_rows(). It is allocated once the operation has matched,
// unless the caller has given places of just the right size.
struct ResultRows {
  struct Place {
    std::byte* data;
    size_t bytes;
  };

  size_t in_input;
  size_t bytes_each;
  std::vector<size_t> offsets = {};  // These are each source's first row, and then the total.
  Buffer result = nullptr;
  std::vector<Place> places = {};  // There is one for all sources, or one for each.

  bool fits_places() const;
  std::byte* start_of(int source) const {
    if (places.size() > 1) return places[source].data;
    return (places.empty() ? result.get() : places[0].data) + offsets[source] * bytes_each;
  }
};

// The size of what one rank gives to one tensor, and where that goes if it is only copied.
struct Contribution {
  std::byte* output;
  size_t bytes;
};

enum class Status : uint8_t { kPending, kDone, kMismatch, kRankLost, kFailed };

// The tensors' memory must stay valid until the status is no longer kPending. A GPU operation's
// tensors have no memory here, and it is kDone as soon as it has matched.
class Operation {
 public:
  Operation(const Request& request, std::optional<std::string_view> name);

  // Makes a joined rank's part in the others' operation. It gives the op's identity, or no rows.
  static std::shared_ptr<Operation> stand_in(const Signature& signature);

  void add_tensor(const void* input, void* output, DType dtype, const intptr_t* shape, int ndim);

  // Call these only after the operation has matched.
  Contribution contribution_of(int rank, size_t tensor) const;
  size_t bytes_from(int rank) const;

  // Switches to copies, so that the caller has its memory back. No data may be moving yet.
  void detach();

  bool accepts(int sender, int ranks) const { return root == sender || root == ranks; }
  std::optional<std::string_view> name() const { return named ? name_in(key) : std::nullopt; }
  Status status() const { return status_.load(std::memory_order_acquire); }
  bool pending() const { return status() == Status::kPending; }
  void finish(Status status) { status_.store(status, std::memory_order_release); }

  const Kind kind;
  const Op op;
  const int root;
  const bool refused;
  const bool on_gpu;
  const bool named;
  std::string key;  // The matcher sets this if the operation is unnamed.
  std::string signature;
  std::vector<Tensor> tensors;
  std::vector<ResultRows> rows;  // Each tensor has one if changes_rows().
  // An alltoall sends each rank this many rows. The number that it expects from each may follow.
  std::vector<size_t> splits;
  std::string location;   // This is set if all its tensors lie in shared arrays.
  size_t bytes = 0;       // This is the size of all inputs together.
  int last_to_join = -1;  // This is a join's result. It stays -1 if the rank was recalled.
  int peer = -1;          // A send or a receive has been paired with this rank.
  int timeline_lane = -1;
  uint64_t gpu_token = 0;   // Python knows it by this number, which is 0 for a stand-in.
  uint64_t gpu_number = 0;  // This numbers the set's matched GPU operations, from 1.

  // Each of these explains one status of failure.
  std::vector<std::string> signatures_by_rank;  // kMismatch; for two, the sender's is first
  std::vector<size_t> bad_split;  // kMismatch; a sender, a receiver, and the rows that each has
  std::vector<int> lost_ranks;    // kRankLost
  std::string failure;            // kFailed

 private:
  std::atomic<Status> status_{Status::kPending};
  std::vector<Buffer> own_memory_;
};

using OperationPtr = std::shared_ptr<Operation>;

}  // namespace ringreduce
