#include "operations/shared_arrays.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <system_error>

#include "operations/wire.h"

namespace ringreduce {

// Arrays at equal offsets in their pages would compete for cache sets, which halves the speed.
size_t stride_for(size_t bytes) {
  constexpr size_t kPageBytes = 4096, kStagger = kPageBytes / 2 + 64;
  return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes + kStagger;
}

std::shared_ptr<std::byte> SharedArrays::map(int fd, size_t bytes, int rank, int size) {
  const size_t stride = stride_for(bytes), total = size * stride;
  struct stat file;
  if (fstat(fd, &file) != 0) throw std::system_error(errno, std::generic_category(), "fstat");
  void* whole = mmap(nullptr, total, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (whole == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  const std::shared_ptr<std::byte> own(static_cast<std::byte*>(whole) + rank * stride,
                                       [whole, total](std::byte*) { munmap(whole, total); });
  for (auto each = by_address_.begin(); each != by_address_.end();) {
    each = each->second.memory.expired() ? by_address_.erase(each) : std::next(each);
  }
  by_address_[reinterpret_cast<uintptr_t>(own.get())] = {own, bytes, file.st_ino};
  return own;
}

void SharedArrays::locate(Operation& operation) const {
  if (by_address_.empty() || operation.kind != Kind::kAllreduce) return;
  std::string location;
  for (Tensor& tensor : operation.tensors) {
    const auto address = reinterpret_cast<uintptr_t>(tensor.input);
    const auto after = by_address_.upper_bound(address);
    if (tensor.input != tensor.output || after == by_address_.begin()) return;
    const auto& [start, array] = *std::prev(after);
    if (array.memory.expired() || address - start + tensor.bytes() > array.bytes) return;
    tensor.stride = stride_for(array.bytes);
    put_number(location, array.inode);
    put_number(location, address - start);
  }
  operation.location = std::move(location);
}

}  // namespace ringreduce
