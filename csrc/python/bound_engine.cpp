#include "python/bound_engine.h"

#include <unistd.h>

namespace nb = nanobind;

namespace ringreduce {
namespace {

// After this long, Python takes over the wait, to handle signals and keep the deadline.
constexpr double kFirstWaitSeconds = 0.05;
constexpr double kLastWaitSeconds = 3;

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // Before 3.14, an exiting interpreter ends a daemon thread here by unwinding its stack,
      // which would free Python objects without the GIL.
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

}  // namespace

Ticket::~Ticket() {
  if (operation && operation->pending()) ledger->orphans.emplace_back(operation, std::move(arrays));
}

void Ticket::free_name() {
  if (!operation->named) return;
  const auto taken = ledger->names.find(operation->key);
  if (taken != ledger->names.end() && taken->second == operation) ledger->names.erase(taken);
}

nb::object Ticket::collect() {
  const Status status = operation->status();
  if (status == Status::kPending) return nb::none();
  free_name();
  if (status != Status::kDone) return nb::none();
  if (operation->kind == Kind::kJoin) return nb::int_(operation->last_to_join);
  return arrays.result(*operation);
}

BoundEngine::BoundEngine(Transport transport, EngineOptions options)
    : engine_(std::make_unique<Engine>(std::move(transport), std::move(options))), pid_(getpid()) {}

BoundEngine::~BoundEngine() {
  // A forked child has no background thread to join.
  if (getpid() != pid_) static_cast<void>(engine_.release());
  engine_.reset();  // before the orphans go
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
  Arrays attached;
  try {
    if (!attached.attach(*operation, arrays, mode & kGrouped, mode & kInPlace)) return nb::none();
    admit(operation);
  } catch (const nb::builtin_exception& error) {
    const bool taken = operation->named && ledger_->names.count(operation->key) > 0;
    refuse(request.kind, name_text,
           std::string(taken ? kBadName : "") + "ValueError: " + error.what());
    throw;
  } catch (const std::exception&) {
    refuse(request.kind, name_text, "MemoryError: no room for the result");
    throw;
  }

  Ticket ticket(operation, ledger_);
  ticket.arrays = std::move(attached);
  engine_->submit(operation, mode & kAsync);
  if (!(mode & kAsync)) {
    if (wait(*operation, kFirstWaitSeconds)) {
      if (nb::object result = ticket.collect(); !result.is_none()) return result;
    } else if (PyErr_CheckSignals() < 0) {
      // Left to Python, the handler would raise before the caller has the ticket to let go of.
      nb::python_error raised;
      let_go(ticket);
      throw raised;
    }
  }
  ticket.group = nb::borrow(group);
  return nb::cast(std::move(ticket));
}

// Checking and taking the name must be one step, so these two refusals are not left to Python.
void BoundEngine::admit(const OperationPtr& operation) {
  const bool carries_data = operation->kind < Kind::kBarrier;
  if (carries_data && std::max(engine_->pending_count(), ledger_->names.size()) >= kMostInFlight) {
    throw nb::value_error((std::to_string(kMostInFlight) +
                           " operations are in flight, which is the limit. Call synchronize on "
                           "earlier handles first.")
                              .c_str());
  }
  if (operation->named && !ledger_->names.emplace(operation->key, operation).second) {
    throw nb::value_error(("'" + operation->key.substr(1) +
                           "' has the same name as another tensor in flight. Call synchronize on "
                           "that one's handle first, or use another name.")
                              .c_str());
  }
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
  auto& orphans = ledger_->orphans;
  if (orphans.size() < orphans_at_next_sweep_) return;
  // Set aside first: freeing an array can run Python code that comes back here.
  decltype(Ledger::orphans) finished;
  for (auto next = orphans.begin(); next != orphans.end();) {
    const auto orphan = next++;
    if (!orphan->first->pending()) finished.splice(finished.end(), orphans, orphan);
  }
  orphans_at_next_sweep_ = std::max<size_t>(1, 2 * orphans.size());
}

void BoundEngine::free_finished_names() {
  auto& names = ledger_->names;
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

void BoundEngine::refuse(Kind kind, std::optional<std::string_view> name, std::string_view reason) {
  engine_->submit(std::make_shared<Operation>(Request{kind, Op::kSum, 0, reason, true}, name),
                  true);
}

bool BoundEngine::wait(const Operation& operation, double seconds) {
  const WithoutGil released;
  const std::chrono::duration<double> limit(seconds);
  return engine_->wait(operation, std::chrono::duration_cast<Clock::duration>(limit));
}

}  // namespace ringreduce
