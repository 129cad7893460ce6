#pragma once

#include <cstddef>
#include <cstdint>

namespace ringreduce {

// Tells copies that should be equal apart, at the speed of memory. It is no defence against
// forgery.
uint64_t checksum(const std::byte* data, size_t bytes);

}  // namespace ringreduce
