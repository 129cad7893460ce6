#pragma once

#include <cstddef>
#include <cstdint>

namespace ringreduce {

// Detects copies that differ by accident, at the speed of memory. It is not a secure hash.
uint64_t checksum(const std::byte* data, size_t bytes);

}  // namespace ringreduce
