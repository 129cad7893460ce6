#include "operations/buffer.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "process/clock.h"

namespace ringreduce {
namespace {

constexpr size_t kHugePagesFrom = 4 << 20;  // as in NumPy
constexpr uintptr_t kPageBytes = 4096;

struct alignas(64) Header {
  size_t bytes;
};

// These are atomic because a fork could leave a lock held.
std::atomic<Header*> kept[2];
std::atomic<Clock::time_point> last_kept_at;

// The data starts somewhere in the cache line after the header.
Buffer data_of(Header* header, const void* like) {
  const uintptr_t shift = reinterpret_cast<uintptr_t>(like) % sizeof(Header);
  return Buffer(reinterpret_cast<std::byte*>(header + 1) + shift -
                shift % alignof(std::max_align_t));
}

Header* header_of(void* data) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  return reinterpret_cast<Header*>(address - address % sizeof(Header)) - 1;
}

// The newest buffer goes first, and the oldest is freed.
void keep(Header* header) {
  for (auto& slot : kept) {
    if (header) header = slot.exchange(header);
  }
  std::free(header);
}

Header* take_kept(size_t bytes) {
  for (auto& slot : kept) {
    Header* header = slot.exchange(nullptr);
    if (!header) continue;
    if (header->bytes >= bytes && header->bytes - bytes <= bytes / 8) return header;
    std::free(slot.exchange(header));
  }
  return nullptr;
}

}  // namespace

Buffer allocate_buffer(size_t bytes, const void* like) {
  if (Header* header = bytes >= kSmallestKept ? take_kept(bytes) : nullptr) {
    return data_of(header, like);
  }
  void* memory = nullptr;
  if (posix_memalign(&memory, alignof(Header), 2 * sizeof(Header) + bytes) != 0)
    throw std::bad_alloc();
  if (bytes >= kHugePagesFrom) {
    const uintptr_t skipped = -reinterpret_cast<uintptr_t>(memory) % kPageBytes;
    madvise(static_cast<char*>(memory) + skipped, bytes - skipped, MADV_HUGEPAGE);
  }
  return data_of(new (memory) Header{bytes}, like);
}

void free_buffer(void* data) noexcept {
  Header* header = header_of(data);
  if (header->bytes < kSmallestKept) return std::free(header);
  last_kept_at = Clock::now();
  keep(header);
}

void trim_buffers(bool at_once) {
  if (!at_once && Clock::now() - last_kept_at.load() < std::chrono::seconds(1)) return;
  for (auto& slot : kept) std::free(slot.exchange(nullptr));
}

}  // namespace ringreduce
