// Memory for large results, and for those whose size only the engine knows.
//
// Faulting in fresh pages takes as long as the transfer that fills them, so the last few large
// buffers to be freed are kept for a moment, for a loop's next call.
#pragma once

#include <cstddef>
#include <memory>

namespace ringreduce {

constexpr size_t kSmallestKept = 256 << 10;

void free_buffer(void* data) noexcept;

struct BufferDeleter {
  void operator()(std::byte* data) const { free_buffer(data); }
};
using Buffer = std::unique_ptr<std::byte, BufferDeleter>;

// The buffer gets about the offset of `like` in its cache line, which makes copies quicker.
Buffer allocate_buffer(size_t bytes, const void* like = nullptr);

// Gives the kept buffers back to the system, once none has been freed for a second or, with
// `at_once`, now.
void trim_buffers(bool at_once);

}  // namespace ringreduce
