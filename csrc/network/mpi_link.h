// Links over MPI's point-to-point messages, for ranks that share no memory.
#pragma once

#include "links/link.h"
#include "links/mpi_library.h"

namespace ringreduce {

// Nobody else may send or receive on `comm`. `packet_bytes` is a multiple of 64. `own_host` is
// shared memory for this host's ranks, if they have some.
Transport mpi_transport(std::shared_ptr<MpiCommunicator> comm, int rank, Hosts hosts,
                        size_t packet_bytes, std::optional<Transport> own_host = std::nullopt);

}  // namespace ringreduce
