#include "python/bound_engine.h"

#include <unistd.h>

namespace nb = nanobind;

namespace ringreduce {
namespace {

// After this long, Python takes over the wait, to handle signals and keep the deadline.
constexpr double kFirstWaitSeconds = 0.05;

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

BoundEngine::BoundEngine(Transport transport, bool crowded)
    : engine_(std::make_unique<Engine>(std::move(transport), crowded)), pid_(getpid()) {}

BoundEngine::~BoundEngine() {
  // A forked child has no background thread to join.
  if (getpid() != pid_) static_cast<void>(engine_.release());
  engine_.reset();  // before the arrays go
}

nb::object BoundEngine::run(const Request& request, nb::handle name, nb::handle arrays,
                            bool grouped, bool in_place) {
  std::optional<std::string_view> name_text;
  if (!name.is_none()) {
    Py_ssize_t length = 0;
    const char* text = PyUnicode_AsUTF8AndSize(name.ptr(), &length);
    if (!text) {
      PyErr_Clear();
      return nb::none();
    }
    name_text.emplace(text, length);
  }
  Ticket ticket{std::make_shared<Operation>(request, name_text), {}};
  Operation& operation = *ticket.operation;
  try {
    if (!ticket.arrays.attach(operation, arrays, grouped, in_place)) return nb::none();
  } catch (const std::exception&) {
    refuse(request.kind, name_text, "MemoryError: no room for the result");
    throw;
  }

  late_.remove_if([](const Ticket& late) { return !late.operation->pending(); });
  engine_->submit(ticket.operation);
  if (!wait(operation, kFirstWaitSeconds)) late_.push_back(ticket);
  if (operation.status() == Status::kDone) return ticket.arrays.result(operation);
  return nb::cast(std::move(ticket));
}

void BoundEngine::refuse(Kind kind, std::optional<std::string_view> name, std::string_view reason) {
  engine_->submit(std::make_shared<Operation>(Request{kind, Op::kSum, 0, reason, true}, name));
  engine_->kick();
}

bool BoundEngine::wait(const Operation& operation, double seconds) {
  const WithoutGil released;
  const std::chrono::duration<double> limit(seconds);
  return engine_->wait(operation, std::chrono::duration_cast<Clock::duration>(limit));
}

}  // namespace ringreduce
