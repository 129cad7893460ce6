// ringreduce._native. Its interface is described in ringreduce/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "kernels/kernels.h"
#include "links/shm_link.h"
#include "network/mpi_link.h"
#include "network/tcp_link.h"
#include "operations/wire.h"
#include "process/exit.h"
#include "process/watchdog.h"
#include "python/bound_engine.h"
#include "python/gil.h"
#include "python/shortcut.h"

namespace nb = nanobind;

namespace ringreduce {
namespace {

nb::tuple describe(std::string_view encoded) {
  const Signature signature(encoded);
  nb::list tensors;
  for (const auto& [dtype, shape] : signature.tensors) {
    tensors.append(nb::make_tuple(info(dtype).name, nb::tuple(nb::cast(shape))));
  }
  const Request& request = signature.request;
  nb::list terms;
  for (Reader reader(request.terms); !reader.empty();) terms.append(reader.text());
  return nb::make_tuple(static_cast<int>(request.kind), static_cast<int>(request.op), request.root,
                        nb::tuple(terms), request.refusal, request.reason, request.on_gpu,
                        nb::tuple(tensors));
}

// `terms` is a tuple of strings. If all are empty, so is the result.
std::string encoded_terms(const nb::tuple& terms) {
  std::string encoded;
  for (nb::handle term : terms) put_text(encoded, nb::cast<std::string_view>(term));
  if (encoded.size() == terms.size()) encoded.clear();
  return encoded;
}

void bind_tickets(nb::module_& module) {
  nb::enum_<Status>(module, "Status")
      .value("PENDING", Status::kPending)
      .value("DONE", Status::kDone)
      .value("MISMATCH", Status::kMismatch)
      .value("RANK_LOST", Status::kRankLost)
      .value("FAILED", Status::kFailed);

  nb::enum_<Refusal>(module, "Refusal")
      .value("NONE", Refusal::kNone)
      .value("ARGUMENTS", Refusal::kArguments)
      .value("NAME", Refusal::kName);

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
      .def_prop_ro("bad_split", [](Ticket& self) { return self.operation->bad_split; })
      .def_prop_ro("peer", [](Ticket& self) { return self.operation->peer; })
      .def_prop_ro("name", [](Ticket& self) { return self.operation->name(); })
      .def_prop_ro("gpu_token", [](Ticket& self) { return self.operation->gpu_token; })
      .def_prop_ro("gpu_number", [](Ticket& self) { return self.operation->gpu_number; })
      .def_prop_ro("row_offsets",
                   [](Ticket& self) {
                     nb::list offsets;
                     for (const ResultRows& rows : self.operation->rows)
                       offsets.append(rows.offsets);
                     return offsets;
                   })
      .def_rw("group", &Ticket::group)
      .def_rw("deliver", &Ticket::deliver)
      .def_rw("watch", &Ticket::watch, nb::for_setter(nb::arg("value").none()))
      .def("collect", &Ticket::collect)
      .def("collect_if_plain",
           [](Ticket& self) { return self.deliver.is_none() ? self.collect() : nb::none(); });

  nb::class_<Holdup>(module, "Holdup")
      .def_ro("missing_ranks", &Holdup::missing_ranks)
      .def_ro("ranks_that_left", &Holdup::ranks_that_left)
      .def_ro("lagging_ranks", &Holdup::lagging_ranks)
      .def_ro("silent_rank", &Holdup::silent_rank)
      .def_ro("silent_rank_relays", &Holdup::silent_rank_relays)
      .def_ro("silent_seconds", &Holdup::silent_seconds)
      .def_ro("stall_reports", &Holdup::stall_reports)
      .def_prop_ro("open_calls", [](Holdup& self) {
        nb::list calls;
        for (const OpenCall& call : self.open_calls) {
          calls.append(nb::make_tuple(call.rank, call.name, describe(call.signature)));
        }
        return calls;
      });
}

Kind kind_of(nb::handle kind) { return static_cast<Kind>(small_int(kind, kKindCount).value()); }

std::vector<size_t> splits_of(const Request& request, nb::handle argument) {
  if (request.kind != Kind::kAlltoall) return {};
  return nb::cast<std::vector<size_t>>(argument);
}

nb::object submit(BoundEngine& self, nb::handle kind, nb::handle arrays, int mode, nb::handle name,
                  nb::handle argument, const nb::tuple& terms, nb::handle group) {
  const std::string encoded = encoded_terms(terms);
  const std::optional<Request> request = self.request_of(kind_of(kind), mode, argument, encoded);
  if (!request) return nb::none();
  return self.submit(*request, splits_of(*request, argument), arrays, mode, name, group);
}

Ticket submit_on_gpu(BoundEngine& self, nb::handle kind, nb::list tensors, int mode,
                     std::optional<std::string_view> name, nb::handle argument,
                     const nb::tuple& terms, uint64_t token) {
  const std::string encoded = encoded_terms(terms);
  Request request = self.request_of(kind_of(kind), mode, argument, encoded).value();
  request.on_gpu = true;
  return self.submit_on_gpu(request, splits_of(request, argument), tensors, mode, name, token);
}

// This is mapped before there is an engine, so that ranks can first agree that all have it.
struct SharedMemory {
  SharedMemory(int fd, int ranks) : bytes(map_shared_memory(fd, ranks)), ranks(ranks) {}

  std::shared_ptr<std::byte> bytes;
  int ranks;
};

Transport over_shared_memory(const SharedMemory& memory, int rank, std::vector<pid_t> pids) {
  return shared_memory_transport(memory.bytes, rank, memory.ranks, std::move(pids));
}

std::optional<Transport> on_own_host(const std::optional<SharedMemory>& memory, int local_rank) {
  return memory ? std::optional(over_shared_memory(*memory, local_rank, {})) : std::nullopt;
}

Transport over_mpi(std::shared_ptr<MpiCommunicator> comm, int rank, const std::vector<int>& leaders,
                   size_t packet_bytes, std::optional<SharedMemory> memory) {
  const Hosts hosts(leaders);
  return mpi_transport(std::move(comm), rank, hosts, packet_bytes,
                       on_own_host(memory, hosts.local_rank(rank)));
}

Transport over_tcp(std::shared_ptr<Sockets> control, std::shared_ptr<Sockets> data,
                   std::shared_ptr<Sockets> pairs, std::shared_ptr<Sockets> within_host, int rank,
                   const std::vector<int>& leaders, std::optional<SharedMemory> memory) {
  const Hosts hosts(leaders);
  return tcp_transport(std::move(control), std::move(data), std::move(pairs),
                       std::move(within_host), rank, hosts,
                       on_own_host(memory, hosts.local_rank(rank)));
}

void bind_engine(nb::module_& module) {
  nb::class_<SharedMemory>(module, "SharedMemory").def(nb::init<int, int>());

  nb::class_<Transport>(module, "Transport")
      .def_static("over_shared_memory", &over_shared_memory)
      .def_static("over_mpi", &over_mpi, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
                  nb::arg().none())
      .def_static("over_tcp", &over_tcp, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
                  nb::arg(), nb::arg().none());

  nb::class_<Sockets>(module, "Sockets", nb::is_weak_referenceable())
      .def(nb::init<std::vector<int>>())
      .def("lost_peers", &Sockets::lost_peers)
      .def("has_unsent", &Sockets::has_unsent)
      .def("close", &Sockets::close);

  nb::class_<BoundEngine>(module, "Engine")
      .def(
          "__init__",
          [](BoundEngine* self, Transport& transport, bool crowded,
             std::shared_ptr<Timeline> timeline, std::shared_ptr<Sequencer> sequencer, int set_id) {
            new (self) BoundEngine(std::move(transport), {crowded, std::move(timeline), set_id == 0,
                                                          std::move(sequencer), set_id});
          })
      .def("submit", &submit, nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(),
           nb::arg().none(), nb::arg(), nb::arg())
      .def("submit_on_gpu", &submit_on_gpu, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg().none(), nb::arg(), nb::arg())
      .def("latest_on_gpu",
           [](BoundEngine& self) {
             OperationPtr latest = self.engine().latest_on_gpu();
             return latest ? nb::cast(Ticket(std::move(latest), nullptr)) : nb::none();
           })
      .def("on_gpu_start",
           [](BoundEngine& self, Ticket& ticket) { self.engine().on_gpu_start(*ticket.operation); })
      .def("on_gpu_failure", [](BoundEngine& self) { self.engine().on_gpu_failure(); })
      .def("gpu_failures", [](BoundEngine& self) { return self.engine().gpu_failures(); })
      .def("on_gpu_end",
           [](BoundEngine& self, Ticket& ticket) { self.engine().on_gpu_end(*ticket.operation); })
      .def(
          "refuse",
          [](BoundEngine& self, nb::handle kind, std::optional<std::string_view> name,
             Refusal refusal,
             std::string_view reason) { self.refuse(kind_of(kind), name, refusal, reason); },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("wait", [](BoundEngine& self, Ticket& ticket,
                      double seconds) { return self.wait(*ticket.operation, seconds); })
      .def("map_array", &BoundEngine::map_array)
      .def("let_go", &BoundEngine::let_go)
      .def("poll", &BoundEngine::poll)
      .def("post", &BoundEngine::post)
      .def("listen", &BoundEngine::listen)
      .def("has_ended", [](BoundEngine& self) { return self.engine().has_ended(); })
      .def("free_finished_names", &BoundEngine::free_finished_names)
      .def("progress", [](BoundEngine& self,
                          Ticket& ticket) { return self.engine().progress(*ticket.operation); })
      .def("holdup", [](BoundEngine& self,
                        Ticket& ticket) { return self.engine().holdup(*ticket.operation); })
      .def("probe", [](BoundEngine& self, bool reporting) { self.engine().probe(reporting); })
      .def("abandon",
           [](BoundEngine& self, const std::string& reason) { self.engine().abandon(reason); });
}

nb::object take_round(Sequencer& self, double seconds) {
  std::optional<GpuRound> round;
  {
    const WithoutGil released;
    round = self.take(duration_of(seconds));
  }
  if (!round) return nb::none();
  nb::list tickets;
  for (OperationPtr& operation : round->operations)
    tickets.append(Ticket(std::move(operation), nullptr));
  return nb::make_tuple(round->set_id, tickets, round->is_last);
}

// Python runs signal handlers only between its own instructions, so none can interrupt this loop.
nb::object run_in_turn(Sequencer& self, uint64_t token, const nb::list& steps) {
  if (!self.try_begin_turn(token)) return nb::none();
  try {
    for (nb::handle step : steps) step();
  } catch (const nb::python_error& error) {
    return nb::borrow(error.value());
  }
  self.end_turn();
  return nb::none();
}

void bind_sequencer(nb::module_& module) {
  nb::class_<Sequencer>(module, "Sequencer")
      .def(nb::init<>())
      .def("take", &take_round)
      .def("end_turn", &Sequencer::end_turn)
      .def("wake", &Sequencer::wake)
      .def("claim", &Sequencer::claim)
      .def("is_turn_of", &Sequencer::is_turn_of)
      .def("run_in_turn", &run_in_turn)
      .def("halt", &Sequencer::halt)
      .def("has_rounds", &Sequencer::has_rounds)
      .def("take_dropped", &Sequencer::take_dropped);
}

void bind_timeline(nb::module_& module) {
  nb::class_<Timeline>(module, "Timeline")
      .def(nb::init<>())
      .def("start",
           [](Timeline& self, int rank, std::string_view label, int64_t origin_ns,
              bool mark_rounds) {
             const Clock::time_point origin{std::chrono::nanoseconds(origin_ns)};
             self.start(rank, label, origin, mark_rounds);
           })
      .def("open", &Timeline::open)
      .def("is_recording", &Timeline::recording)
      .def("stop", &Timeline::stop)
      .def("close", &Timeline::close);
}

void bind_process(nb::module_& module) {
  nb::class_<MpiCommunicator>(module, "MpiCommunicator");
  module.def("open_mpi_communicator", [](std::string library, size_t handle_bytes,
                                         uintptr_t byte_type, int any_source, uintptr_t handle) {
    return open_mpi_communicator({std::move(library), handle_bytes, byte_type, any_source}, handle);
  });
  module.def("read_process", [](pid_t pid, uintptr_t address, size_t length) {
    std::string text(length, 0);
    return read_process(pid, address, text.data(), length) ? nb::bytes(text.data(), length)
                                                           : nb::bytes("");
  });
  module.def("end_rank_at_exit", &end_rank_at_exit, nb::arg().none(), nb::arg(), nb::arg());
  module.def("end_with_launcher", &end_with_launcher);
  module.def("abort_job_at_exit", &abort_job_at_exit);

  nb::class_<Watchdog>(module, "Watchdog")
      .def("__init__",
           [](Watchdog* self, double warn_after, std::string warning, double fail_after,
              std::string failure) {
             new (self)
                 Watchdog({warn_after, std::move(warning)}, {fail_after, std::move(failure)});
           })
      .def("cancel", &Watchdog::cancel);
  nb::class_<CallGuard>(module, "CallGuard")
      .def(nb::init<double, std::string, std::string>())
      .def("enter", &CallGuard::enter)
      .def("leave", &CallGuard::leave);
  module.def("end_process", &end_process);
}

}  // namespace
}  // namespace ringreduce

NB_MODULE(_native, module) {
  using namespace ringreduce;
  import_numpy();
  // A failed job exits with its engine still alive, on purpose.
  nb::set_leak_warnings(false);
  bind_tickets(module);
  bind_timeline(module);
  bind_sequencer(module);
  bind_engine(module);
  bind_process(module);
  module.attr("LONGEST_NAME") = kLongestName;
  module.def("model_allreduce",
             [](size_t bytes, int ranks, int hosts, double step, double message, double byte) {
               const Layout layout{ranks, hosts};
               const Costs network{step, message, byte};
               const double ring = cost_of(Algorithm::kTwoLevelRing, bytes, layout, network);
               return nb::make_tuple(cost_of_allreduce(bytes, layout, network),
                                     cost_of_round(0, layout, network) + ring);
             });
  module.def("shortcut", &make_shortcut);
  module.def("array_over", &array_over);
  module.def("checksum", &checksum_of);
  module.def("convert_floats", &convert_floats);
  module.def("shared_memory_bytes", &shared_memory_bytes);
  module.def("stride_for", &stride_for);
  module.def("instruction_set", [] { return best_instruction_set().name; });
  module.def("can_send", [](nb::handle dtype) { return native_dtype(dtype).has_value(); });
  module.def("can_reduce", [](nb::handle dtype, nb::handle op) {
    return can_reduce(native_dtype(dtype).value(), op_of(op).value());
  });
}
