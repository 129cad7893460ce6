// The few MPI calls that we make, found at run time so that one build serves every MPI.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace ringreduce {

// One communicator. Sizes are in bytes. A failed call throws std::runtime_error.
class MpiCommunicator {
 public:
  using Request = uint64_t;  // This holds an MPI_Request of either width.
  static constexpr int kAnyPeer = -1;

  virtual ~MpiCommunicator() = default;
  // A `synchronous` send completes only once the peer has begun to receive it.
  virtual void isend(const void* data, int bytes, int peer, int tag, bool synchronous,
                     Request& request) = 0;
  virtual void irecv(void* data, int bytes, int peer, int tag, Request& request) = 0;
  virtual bool iprobe(int peer, int tag) = 0;
  virtual bool test(Request& request) = 0;

  virtual bool finalized() = 0;
  virtual void finalize() = 0;
  virtual void abort(int status) = 0;
};

// What mpi.h would have told us, as mpi4py reports it.
struct MpiAbi {
  std::string library;  // This names a loaded shared object that links to MPI.
  size_t handle_bytes;  // Handles are ints in MPICH's family and pointers in Open MPI.
  uintptr_t byte_type;
  int any_source;
};

std::shared_ptr<MpiCommunicator> open_mpi_communicator(const MpiAbi& abi, uintptr_t handle);

}  // namespace ringreduce
