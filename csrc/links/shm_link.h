// Links between the ranks of one host, through one block of shared memory.
#pragma once

#include <sys/types.h>

#include <vector>

#include "links/link.h"

namespace ringreduce {

size_t shared_memory_bytes(int size);

// Maps shared_memory_bytes(size) of an open file, or of fresh anonymous memory if `fd` is -1.
std::shared_ptr<std::byte> map_shared_memory(int fd, int size);

// Every rank passes its own mapping of the same memory, which starts as zeros. `pids` has each
// rank's process id if all can read each other's memory, and is otherwise empty.
Transport shared_memory_transport(std::shared_ptr<std::byte> memory, int rank, int size,
                                  std::vector<pid_t> pids);

// Returns false, with errno set, unless all of it could be read.
bool read_process(pid_t pid, uintptr_t address, void* to, size_t bytes);

}  // namespace ringreduce
