#include "python/bound_engine.h"

#include <nanobind/stl/string_view.h>
#include <unistd.h>

#include "python/gil.h"

namespace nb = nanobind;

namespace ringreduce {
namespace {

// After this long, Python takes over the wait, to handle signals and keep the deadline.
constexpr double kFirstWaitSeconds = 0.05;
constexpr double kLastWaitSeconds = 3;

DType dtype_named(nb::handle name) {
  const auto text = nb::cast<std::string_view>(name);
  for (int index = 0; index < kDTypeCount; ++index) {
    if (text == kDTypes[index].name) return static_cast<DType>(index);
  }
  throw nb::type_error("unknown dtype");
}

}  // namespace

std::optional<int> small_int(nb::handle value, int limit) {
  if (!PyLong_Check(value.ptr()) || PyBool_Check(value.ptr())) return std::nullopt;
  int overflow = 0;
  const long number = PyLong_AsLongAndOverflow(value.ptr(), &overflow);
  if (number < 0 || number >= limit) return std::nullopt;
  return static_cast<int>(number);
}

std::optional<Op> op_of(nb::handle value) {
  const std::optional<int> number = small_int(value, 256);
  for (const Op op : kOps) {
    if (number == static_cast<int>(op)) return op;
  }
  return std::nullopt;
}

Ticket::~Ticket() {
  if (operation && operation->pending())
    outstanding->orphans.emplace_back(operation, std::move(arrays));
}

void Ticket::free_name() {
  if (!operation->named) return;
  const auto taken = outstanding->names.find(operation->key);
  if (taken != outstanding->names.end() && taken->second == operation)
    outstanding->names.erase(taken);
}

nb::object Ticket::collect() {
  const Status status = operation->status();
  if (status == Status::kPending) return nb::none();
  free_name();
  if (status != Status::kDone) return nb::none();
  if (operation->kind == Kind::kJoin) return nb::int_(operation->last_to_join);
  if (is_for_two(operation->kind)) return nb::int_(operation->peer);
  if (operation->on_gpu) return nb::cast(Ticket(operation, outstanding));
  return arrays.result(*operation);
}

BoundEngine::BoundEngine(Transport transport, EngineOptions options)
    : engine_(std::make_unique<Engine>(std::move(transport), std::move(options))), pid_(getpid()) {}

BoundEngine::~BoundEngine() {
  // A forked child has no background thread to join.
  if (getpid() != pid_) static_cast<void>(engine_.release());
  engine_.reset();  // It must stop before the orphans' arrays are freed.
}

std::optional<Request> BoundEngine::request_of(Kind kind, int mode, nb::handle argument,
                                               std::string_view terms) const {
  Request request{kind};
  request.terms = terms;
  request.joinable =
      request.kind == Kind::kAllreduce || request.kind == Kind::kBarrier || (mode & kJoinable);
  if (reduces(request.kind)) {
    const std::optional<Op> op = op_of(argument);
    if (!op || (op == Op::kAdasum && kind != Kind::kAllreduce)) return std::nullopt;
    request.op = *op;
  } else if (request.kind == Kind::kBroadcast || is_for_two(request.kind)) {
    const int choices = engine_->size() + (request.kind == Kind::kReceive);
    const std::optional<int> root = small_int(argument, choices);
    if (!root) return std::nullopt;
    request.root = *root;
  }
  return request;
}

nb::object BoundEngine::submit(const Request& request, std::vector<size_t> splits,
                               nb::handle arrays, int mode, nb::handle name, nb::handle group) {
  std::optional<std::string_view> name_text;
  if (!name.is_none()) {
    Py_ssize_t length = 0;
    const char* text = PyUnicode_AsUTF8AndSize(name.ptr(), &length);
    if (!text) PyErr_Clear();
    if (!text || static_cast<size_t>(length) > kLongestName) return nb::none();
    name_text.emplace(text, length);
  }
  sweep_orphans();

  const auto operation = std::make_shared<Operation>(request, name_text);
  operation->splits = std::move(splits);
  const DType float32_as = mode & kAsFloat16    ? DType::kFloat16
                           : mode & kAsBFloat16 ? DType::kBFloat16
                                                : DType::kFloat32;
  Arrays attached;
  try {
    const nb::object inputs = mode & kInto ? arrays[0] : nb::borrow(arrays);
    if (!attached.attach(*operation, inputs, mode & kGrouped, mode & kInPlace, float32_as)) {
      return nb::none();
    }
    if (mode & kInto && !attached.attach_places(*operation, arrays[1])) return nb::none();
  } catch (const std::exception&) {
    refuse(request.kind, name_text, Refusal::kArguments, "MemoryError: no room for the result");
    throw;
  }
  shared_arrays_.locate(*operation);
  admit(operation);

  Ticket ticket(operation, outstanding_);
  ticket.arrays = std::move(attached);
  engine_->submit(operation, mode & kAsync);
  if (!(mode & kAsync)) {
    if (wait(*operation, kFirstWaitSeconds)) {
      if (nb::object result = ticket.collect(); !result.is_none()) return result;
    } else if (PyErr_CheckSignals() < 0) {
      // Python would run the signal handler before the caller had a ticket to pass to let_go().
      nb::python_error raised;
      let_go(ticket);
      throw raised;
    }
  }
  ticket.group = nb::borrow(group);
  return nb::cast(std::move(ticket));
}

Ticket BoundEngine::submit_on_gpu(const Request& request, std::vector<size_t> splits,
                                  nb::list tensors, int mode, std::optional<std::string_view> name,
                                  uint64_t token) {
  const auto operation = std::make_shared<Operation>(request, name);
  operation->splits = std::move(splits);
  operation->gpu_token = token;
  std::vector<intptr_t> shape;
  for (nb::handle tensor : tensors) {
    shape.clear();
    for (nb::handle extent : nb::tuple(tensor[1])) shape.push_back(nb::cast<intptr_t>(extent));
    operation->add_tensor(nullptr, nullptr, dtype_named(tensor[0]), shape.data(),
                          static_cast<int>(shape.size()));
  }
  admit(operation);
  engine_->submit(operation, mode & kAsync);
  return Ticket(operation, outstanding_);
}

// Checking and taking the name must be one step, so these two refusals are not left to Python.
void BoundEngine::admit(const OperationPtr& operation) {
  const auto reject = [&](const std::string& reason) {
    const bool taken = operation->named && outstanding_->names.count(operation->key) > 0;
    refuse(operation->kind, operation->name(), taken ? Refusal::kName : Refusal::kArguments,
           "ValueError: " + reason);
    throw nb::value_error(reason.c_str());
  };
  const bool carries_data = operation->kind < Kind::kBarrier || is_for_two(operation->kind);
  if (carries_data &&
      std::max(engine_->pending_count(), outstanding_->names.size()) >= kMostInFlight) {
    reject(std::to_string(kMostInFlight) +
           " operations are in flight, which is the limit. Call synchronize on earlier handles "
           "first.");
  }
  if (operation->named && !outstanding_->names.emplace(operation->key, operation).second) {
    reject("'" + std::string(*operation->name()) +
           "' has the same name as another tensor in flight. Call synchronize on that one's "
           "handle first, or use another name.");
  }
}

nb::object BoundEngine::map_array(int fd, size_t bytes, int rank) {
  return bytes_over(shared_arrays_.map(fd, bytes, rank, engine_->size()), bytes);
}

void BoundEngine::let_go(Ticket& ticket) {
  Operation& operation = *ticket.operation;
  // If data is moving then all ranks are in the call, and it ends soon unless one has frozen.
  while (!engine_->detach(operation)) {
    const uint64_t before = engine_->progress(operation);
    if (!wait(operation, kLastWaitSeconds) && engine_->progress(operation) == before) {
      engine_->abandon("a transfer was interrupted");
    }
  }
  ticket.arrays = {};
  ticket.free_name();
}

void BoundEngine::sweep_orphans() {
  auto& orphans = outstanding_->orphans;
  if (orphans.size() < orphans_at_next_sweep_) return;
  // Unlink them before freeing them, since freeing an array can run Python code that comes here.
  decltype(Outstanding::orphans) finished;
  for (auto next = orphans.begin(); next != orphans.end();) {
    const auto orphan = next++;
    if (!orphan->first->pending()) finished.splice(finished.end(), orphans, orphan);
  }
  orphans_at_next_sweep_ = std::max<size_t>(1, 2 * orphans.size());
}

void BoundEngine::free_finished_names() {
  auto& names = outstanding_->names;
  for (auto taken = names.begin(); taken != names.end();) {
    taken = taken->second->pending() ? std::next(taken) : names.erase(taken);
  }
  orphans_at_next_sweep_ = 1;
  sweep_orphans();
}

void BoundEngine::poll() {
  const WithoutGil released;
  engine_->poll();
}

void BoundEngine::post(nb::bytes text) {
  std::string copy(text.c_str(), text.size());
  const WithoutGil released;
  engine_->post(std::move(copy));
}

nb::list BoundEngine::listen(double seconds) {
  std::vector<Post> round;
  {
    const WithoutGil released;
    round = engine_->listen(duration_of(seconds));
  }
  nb::list posts;
  for (const auto& [rank, text] : round) {
    posts.append(nb::make_tuple(rank, nb::bytes(text.data(), text.size())));
  }
  return posts;
}

void BoundEngine::refuse(Kind kind, std::optional<std::string_view> name, Refusal refusal,
                         std::string_view reason) {
  if (is_for_two(kind)) return;  // No other rank counts such calls.
  Request request{kind};
  request.refusal = refusal;
  request.reason = reason;
  engine_->submit(std::make_shared<Operation>(request, name), true);
}

bool BoundEngine::wait(const Operation& operation, double seconds) {
  const WithoutGil released;
  return engine_->wait(operation, duration_of(seconds));
}

}  // namespace ringreduce
