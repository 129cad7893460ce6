#include "links/mpi_library.h"

#include <dlfcn.h>

#include <stdexcept>

namespace ringreduce {
namespace {

// This outsizes any MPI_Status. We read none, but MPI_STATUS_IGNORE differs between libraries.
struct Status {
  uint64_t opaque[8];
};

template <class Signature>
struct Function;

template <class... Arguments>
struct Function<int(Arguments...)> {
  Function(void* library, const char* name)
      : name(name), call(reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))) {
    if (!call) throw std::runtime_error(std::string("the MPI library has no ") + name);
  }

  const char* name;
  int (*call)(Arguments...);
};

template <class Handle>
class LoadedCommunicator final : public MpiCommunicator {
 public:
  LoadedCommunicator(void* library, const MpiAbi& abi, uintptr_t handle)
      : library_(library),
        comm_(static_cast<Handle>(handle)),
        byte_(static_cast<Handle>(abi.byte_type)),
        any_source_(abi.any_source) {}

  void isend(const void* data, int bytes, int peer, int tag, bool synchronous,
             Request& request) override {
    checked(synchronous ? issend_ : isend_, data, bytes, byte_, peer, tag, comm_, &request);
  }

  void irecv(void* data, int bytes, int peer, int tag, Request& request) override {
    checked(irecv_, data, bytes, byte_, peer, tag, comm_, &request);
  }

  bool iprobe(int peer, int tag) override {
    int found = 0;
    checked(iprobe_, peer == kAnyPeer ? any_source_ : peer, tag, comm_, &found, &status_);
    return found;
  }

  bool test(Request& request) override {
    int done = 0;
    checked(test_, &request, &done, &status_);
    return done;
  }

  bool finalized() override {
    int flag = 0;
    finalized_.call(&flag);
    return flag;
  }

  void finalize() override { finalize_.call(); }
  void abort(int status) override { abort_.call(comm_, status); }

 private:
  template <class F, class... Arguments>
  void checked(const F& function, Arguments... arguments) {
    const int code = function.call(arguments...);
    if (code == 0) return;  // The standard makes MPI_SUCCESS 0.
    char text[8192];        // MPI_MAX_ERROR_STRING is 256 in Open MPI and 512 in MPICH.
    int length = 0;
    error_string_.call(code, text, &length);
    throw std::runtime_error(std::string(function.name) + " failed: " + std::string(text, length));
  }

  void* library_;
  Handle comm_, byte_;
  int any_source_;
  Status status_;
  using Send = Function<int(const void*, int, Handle, int, int, Handle, Request*)>;
  Send isend_{library_, "MPI_Isend"}, issend_{library_, "MPI_Issend"};
  Function<int(void*, int, Handle, int, int, Handle, Request*)> irecv_{library_, "MPI_Irecv"};
  Function<int(int, int, Handle, int*, Status*)> iprobe_{library_, "MPI_Iprobe"};
  Function<int(Request*, int*, Status*)> test_{library_, "MPI_Test"};
  Function<int(int, char*, int*)> error_string_{library_, "MPI_Error_string"};
  Function<int(int*)> finalized_{library_, "MPI_Finalized"};
  Function<int()> finalize_{library_, "MPI_Finalize"};
  Function<int(Handle, int)> abort_{library_, "MPI_Abort"};
};

}  // namespace

std::shared_ptr<MpiCommunicator> open_mpi_communicator(const MpiAbi& abi, uintptr_t handle) {
  // It is never closed, since MPI is still called while the process exits.
  void* library = dlopen(abi.library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) throw std::runtime_error(abi.library + " is not loaded");
  if (abi.handle_bytes == sizeof(int)) {
    return std::make_shared<LoadedCommunicator<int>>(library, abi, handle);
  }
  return std::make_shared<LoadedCommunicator<uintptr_t>>(library, abi, handle);
}

}  // namespace ringreduce
