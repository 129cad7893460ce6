// ringreduce._native. Its interface is described in ringreduce/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "links/mpi_link.h"
#include "links/shm_link.h"
#include "process/exit.h"
#include "process/watchdog.h"
#include "python/bound_engine.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ringreduce {
namespace {

// An int, or a member of an IntEnum, from 0 to `limit` - 1.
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

nb::tuple describe(std::string_view encoded) {
  const Signature signature(encoded);
  nb::list tensors;
  for (const auto& [dtype, shape] : signature.tensors) {
    tensors.append(nb::make_tuple(info(dtype).name, nb::tuple(nb::cast(shape))));
  }
  const Request& request = signature.request;
  return nb::make_tuple(name_of(request.kind), static_cast<int>(request.op), request.root,
                        request.detail, request.refused, nb::tuple(tensors));
}

void bind_tickets(nb::module_& module) {
  nb::enum_<Kind>(module, "Kind")
      .value("ALLREDUCE", Kind::kAllreduce)
      .value("BROADCAST", Kind::kBroadcast)
      .value("ALLGATHER", Kind::kAllgather);

  nb::enum_<Status>(module, "Status")
      .value("PENDING", Status::kPending)
      .value("DONE", Status::kDone)
      .value("MISMATCH", Status::kMismatch)
      .value("RANK_LOST", Status::kRankLost)
      .value("FAILED", Status::kFailed);

  nb::class_<Ticket>(module, "Ticket")
      .def_prop_ro("status", [](Ticket& self) { return self.operation->status(); })
      .def_prop_ro("call", [](Ticket& self) { return describe(self.operation->signature); })
      .def_prop_ro("lost_ranks", [](Ticket& self) { return self.operation->lost_ranks; })
      .def_prop_ro("failure", [](Ticket& self) { return self.operation->failure; })
      .def_prop_ro("calls_by_rank",
                   [](Ticket& self) {
                     nb::list calls;
                     for (const std::string& signature : self.operation->signatures_by_rank) {
                       calls.append(describe(signature));
                     }
                     return calls;
                   })
      .def("result", [](Ticket& self) { return self.arrays.result(*self.operation); });

  nb::class_<Holdup>(module, "Holdup")
      .def_ro("missing_ranks", &Holdup::missing_ranks)
      .def_ro("silent_rank", &Holdup::silent_rank)
      .def_ro("silent_seconds", &Holdup::silent_seconds)
      .def_ro("matched", &Holdup::matched)
      .def_ro("transfer_steps", &Holdup::transfer_steps);
}

void bind_engine(nb::module_& module) {
  nb::class_<BoundEngine>(module, "Engine")
      .def_static("over_shared_memory",
                  [](int fd, int rank, int size, bool crowded) {
                    return new BoundEngine(
                        shared_memory_transport(map_shared_memory(fd, size), rank, size), crowded);
                  })
      .def_static("over_mpi",
                  [](std::shared_ptr<MpiCommunicator> comm, int rank, int size, bool crowded) {
                    return new BoundEngine(mpi_transport(std::move(comm), rank, size), crowded);
                  })
      .def(
          "allreduce",
          [](BoundEngine& self, nb::handle arrays, nb::handle op, nb::handle name, bool grouped,
             bool in_place, std::string_view detail) -> nb::object {
            const std::optional<Op> known = op_of(op);
            if (!known) return nb::none();
            return self.run({Kind::kAllreduce, *known, 0, detail}, name, arrays, grouped, in_place);
          },
          nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def(
          "broadcast",
          [](BoundEngine& self, nb::handle arrays, nb::handle root, nb::handle name, bool grouped,
             bool in_place, std::string_view detail) -> nb::object {
            const std::optional<int> rank = small_int(root, self.engine().size());
            if (!rank) return nb::none();
            return self.run({Kind::kBroadcast, Op::kSum, *rank, detail}, name, arrays, grouped,
                            in_place);
          },
          nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def(
          "allgather",
          [](BoundEngine& self, nb::handle arrays, nb::handle name, bool grouped,
             std::string_view detail) {
            return self.run({Kind::kAllgather, Op::kSum, 0, detail}, name, arrays, grouped, false);
          },
          nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg())
      .def("barrier",
           [](BoundEngine& self) {
             return self.run({Kind::kBarrier}, nb::none(), nb::tuple(), true, false);
           })
      .def("leave",
           [](BoundEngine& self) {
             return self.run({Kind::kLeave}, nb::none(), nb::tuple(), true, false);
           })
      .def("refuse", &BoundEngine::refuse, nb::arg(), nb::arg().none(), nb::arg())
      .def("wait", [](BoundEngine& self, Ticket& ticket,
                      double seconds) { return self.wait(*ticket.operation, seconds); })
      .def("holdup", [](BoundEngine& self,
                        Ticket& ticket) { return self.engine().holdup(*ticket.operation); })
      .def("probe", [](BoundEngine& self) { self.engine().probe(); })
      .def("abandon",
           [](BoundEngine& self, const std::string& reason) { self.engine().abandon(reason); });
}

void bind_process(nb::module_& module) {
  nb::class_<MpiCommunicator>(module, "MpiCommunicator");
  module.def("open_mpi_communicator", [](std::string library, size_t handle_bytes,
                                         uintptr_t byte_type, int any_source, uintptr_t handle) {
    return open_mpi_communicator({std::move(library), handle_bytes, byte_type, any_source}, handle);
  });
  module.def("end_mpi_at_exit", &end_mpi_at_exit);
  module.def("abort_job_at_exit", &abort_job_at_exit);

  nb::class_<Watchdog>(module, "Watchdog")
      .def("__init__",
           [](Watchdog* self, double warn_after, std::string warning, double fail_after,
              std::string failure) {
             new (self)
                 Watchdog({warn_after, std::move(warning)}, {fail_after, std::move(failure)});
           })
      .def("cancel", &Watchdog::cancel);
}

}  // namespace
}  // namespace ringreduce

NB_MODULE(_native, module) {
  using namespace ringreduce;
  import_numpy();
  // A failed job exits with its engine still alive, on purpose.
  nb::set_leak_warnings(false);
  bind_tickets(module);
  bind_engine(module);
  bind_process(module);
  module.def("shared_memory_bytes", &shared_memory_bytes);
  module.def("instruction_set", [] { return best_instruction_set().name; });
  module.def("can_send", [](nb::handle dtype) { return native_dtype(dtype).has_value(); });
  module.def("can_reduce", [](nb::handle dtype, nb::handle op) {
    return can_reduce(native_dtype(dtype).value(), op_of(op).value());
  });
}
