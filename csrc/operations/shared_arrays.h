// Files that hold one array for each rank, and that all of them have mapped.
#pragma once

#include <map>

#include "operations/operation.h"

namespace ringreduce {

// How far apart the ranks' arrays lie, given the size of one.
size_t stride_for(size_t bytes);

// Only one thread may use this at a time.
class SharedArrays {
 public:
  // Returns this rank's array. The file stays mapped for as long as that is held.
  std::shared_ptr<std::byte> map(int fd, size_t bytes, int rank, int size);

  // Sets the `location` of an allreduce in place whose tensors all lie in such arrays.
  void locate(Operation& operation) const;

 private:
  struct Array {
    std::weak_ptr<std::byte> memory;
    size_t bytes;
    uint64_t inode;  // This identifies the file on all ranks.
  };

  std::map<uintptr_t, Array> by_address_;
};

}  // namespace ringreduce
