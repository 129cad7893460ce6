// The symbols of libnccl.so.2 that CuPy links to. Each passes its arguments on to nccl.py.
#include <cstddef>
#include <cstdint>

namespace {

using Word = uintptr_t;
using Handler = int (*)(const char* name, const Word* arguments, int count);
struct UniqueId {
  char bytes[128];
};

Handler handler;

template <class... Arguments>
int pass(const char* name, Arguments... arguments) {
  const Word words[] = {Word(arguments)..., 0};
  return handler(name, words, sizeof...(arguments));
}

}  // namespace

// The types and their order are those of nccl.h, with Word for any pointer.
extern "C" {

void set_handler(Handler given) { handler = given; }
int do_nothing(const char*, const Word*, int) { return 0; }
const char* ncclGetErrorString(int) { return "reported by the stand-in for NCCL"; }
int ncclGetVersion(Word version) { return pass(__func__, version); }
int ncclGetUniqueId(Word id) { return pass(__func__, id); }
int ncclCommInitRank(Word comm, int size, UniqueId id, int rank) {
  return pass(__func__, comm, size, &id, rank);
}
int ncclCommInitRankConfig(Word comm, int size, UniqueId id, int rank, Word) {
  return ncclCommInitRank(comm, size, id, rank);
}
int ncclCommDestroy(Word comm) { return pass(__func__, comm); }
int ncclCommAbort(Word comm) { return pass(__func__, comm); }
int ncclCommGetAsyncError(Word comm, Word error) { return pass(__func__, comm, error); }
int ncclGroupStart() { return pass(__func__); }
int ncclGroupEnd() { return pass(__func__); }
int ncclAllReduce(Word from, Word to, size_t count, int type, int op, Word comm, Word stream) {
  return pass(__func__, from, to, count, type, op, comm, stream);
}
int ncclReduceScatter(Word from, Word to, size_t count, int type, int op, Word comm, Word stream) {
  return pass(__func__, from, to, count, type, op, comm, stream);
}
int ncclBroadcast(Word from, Word to, size_t count, int type, int root, Word comm, Word stream) {
  return pass(__func__, from, to, count, type, root, comm, stream);
}
int ncclAllGather(Word from, Word to, size_t count, int type, Word comm, Word stream) {
  return pass(__func__, from, to, count, type, comm, stream);
}
int ncclSend(Word from, size_t count, int type, int peer, Word comm, Word stream) {
  return pass(__func__, from, count, type, peer, comm, stream);
}
int ncclRecv(Word to, size_t count, int type, int peer, Word comm, Word stream) {
  return pass(__func__, to, count, type, peer, comm, stream);
}

// Linked to, but not for ringreduce to call.
int ncclBcast() { return pass(__func__); }
int ncclReduce() { return pass(__func__); }
int ncclCommCount() { return pass(__func__); }
int ncclCommCuDevice() { return pass(__func__); }
int ncclCommUserRank() { return pass(__func__); }
int ncclCommInitAll() { return pass(__func__); }
int ncclCommSplit() { return pass(__func__); }
}
