// The engine as Python sees it: calls that take arrays, release the GIL and return results.
#pragma once

#include <list>
#include <unordered_map>

#include "engine/engine.h"
#include "operations/shared_arrays.h"
#include "python/arrays.h"

namespace ringreduce {

constexpr size_t kLongestName = 4096;  // in UTF-8 bytes
constexpr size_t kMostInFlight = 250'000;

// How a call is made. ringreduce/core/collectives/submit.py has the same flags.
enum Mode : int {
  kGrouped = 1,
  kInPlace = 2,
  kAsync = 4,
  kJoinable = 8,
  kAsFloat16 = 16,
  kAsBFloat16 = 32,
  kInto =
      64,  // The arrays are a pair: a list of inputs, and for each a list of places for its rows.
};

// Accepts an int or a member of an IntEnum, from 0 to `limit` - 1.
std::optional<int> small_int(nanobind::handle value, int limit);
std::optional<Op> op_of(nanobind::handle value);

// What the engine keeps after a call has returned. Touch it only while holding the GIL.
struct Outstanding {
  // A name is taken until its result is collected or, once it has finished, until a barrier.
  std::unordered_map<std::string_view, OperationPtr> names;
  // The arrays of dropped tickets, which the engine may still be using.
  std::list<std::pair<OperationPtr, Arrays>> orphans;
};

// An operation that has been submitted, and the arrays that it needs.
struct Ticket {
  Ticket(OperationPtr operation, std::shared_ptr<Outstanding> outstanding)
      : operation(std::move(operation)), outstanding(std::move(outstanding)) {}
  Ticket(Ticket&&) = default;
  ~Ticket();

  // Frees the name of an operation that has ended, and returns its result. Returns None if it is
  // pending or has failed. A GPU operation gives a second ticket, which holds no Python objects.
  nanobind::object collect();
  void free_name();

  OperationPtr operation;
  std::shared_ptr<Outstanding> outstanding;
  Arrays arrays;
  // Only Python code uses these.
  nanobind::object group = nanobind::none();
  nanobind::object deliver = nanobind::none();
  nanobind::object watch = nanobind::none();
};

// Every method needs the GIL.
class BoundEngine {
 public:
  BoundEngine(Transport transport, EngineOptions options);
  ~BoundEngine();

  // `argument` is a reduction's op, a broadcast's root, or a send's or receive's peer.
  std::optional<Request> request_of(Kind kind, int mode, nanobind::handle argument,
                                    std::string_view terms) const;

  // Submits a call and, unless it is kAsync, waits briefly. Returns the result; or a Ticket, if it
  // is kAsync, late or failed; or None, having done nothing, if the arguments are not plain.
  nanobind::object submit(const Request& request, std::vector<size_t> splits,
                          nanobind::handle arrays, int mode, nanobind::handle name,
                          nanobind::handle group);

  // Submits a call on GPU tensors, each given as a dtype's name and a shape. It does not wait.
  Ticket submit_on_gpu(const Request& request, std::vector<size_t> splits, nanobind::list tensors,
                       int mode, std::optional<std::string_view> name, uint64_t token);

  // Announces that this rank will not take part in a call, without waiting.
  void refuse(Kind kind, std::optional<std::string_view> name, Refusal refusal,
              std::string_view reason);

  // Maps a file that has an array for each rank, and returns this rank's bytes.
  nanobind::object map_array(int fd, size_t bytes, int rank);

  bool wait(const Operation& operation, double seconds);
  // Call this if a blocking call is interrupted. Afterwards the engine leaves its arrays alone.
  void let_go(Ticket& ticket);
  void poll();
  void post(nanobind::bytes text);
  nanobind::list listen(double seconds);
  void free_finished_names();
  Engine& engine() { return *engine_; }

 private:
  void admit(const OperationPtr& operation);
  void sweep_orphans();

  std::unique_ptr<Engine> engine_;
  std::shared_ptr<Outstanding> outstanding_ = std::make_shared<Outstanding>();
  SharedArrays shared_arrays_;
  size_t orphans_at_next_sweep_ = 1;
  pid_t pid_;
};

}  // namespace ringreduce
