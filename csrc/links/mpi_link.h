// Links over MPI's point-to-point messages, for ranks that share no memory.
#pragma once

#include "links/link.h"
#include "links/mpi_library.h"

namespace ringreduce {

// Nobody else may send or receive on `comm`.
Transport mpi_transport(std::shared_ptr<MpiCommunicator> comm, int rank, int size);

}  // namespace ringreduce
