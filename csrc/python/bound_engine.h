// The engine as Python sees it: calls that take arrays, release the GIL and return results.
#pragma once

#include <list>

#include "engine/engine.h"
#include "python/arrays.h"

namespace ringreduce {

// An operation that has been submitted, and the arrays that it needs.
struct Ticket {
  OperationPtr operation;
  Arrays arrays;
};

// Every method needs the GIL.
class BoundEngine {
 public:
  BoundEngine(Transport transport, bool crowded);
  ~BoundEngine();

  // Submits a call and waits briefly. Returns the result; or a Ticket, if it is late or has failed;
  // or None, having done nothing, if the name or the arrays are not plain.
  nanobind::object run(const Request& request, nanobind::handle name, nanobind::handle arrays,
                       bool grouped, bool in_place);

  // Announces that this rank will not take part in a call, without waiting.
  void refuse(Kind kind, std::optional<std::string_view> name, std::string_view reason);

  bool wait(const Operation& operation, double seconds);
  Engine& engine() { return *engine_; }

 private:
  std::unique_ptr<Engine> engine_;
  // A wait can be interrupted and its ticket dropped while the engine still uses the arrays.
  std::list<Ticket> late_;
  pid_t pid_;
};

}  // namespace ringreduce
