#include "kernels/checksum.h"

#include <array>
#include <cstring>

namespace ringreduce {
namespace {

// Each lane has a sum of its own, so that no multiplication waits for the one before it.
using Lanes = std::array<uint64_t, 8>;

// The rotation lets a change in the highest bits reach the others, or two of them would cancel.
uint64_t mix(uint64_t sum, uint64_t word) {
  const uint64_t product = (sum ^ word) * 0x9e3779b97f4a7c15;
  return product << 29 | product >> 35;
}

void add(Lanes& sums, const std::byte* data, size_t bytes) {
  Lanes words{};
  std::memcpy(words.data(), data, bytes);
  for (size_t lane = 0; lane < sums.size(); ++lane) sums[lane] = mix(sums[lane], words[lane]);
}

}  // namespace

uint64_t checksum(const std::byte* data, size_t bytes) {
  Lanes sums{};
  size_t done = 0;
  for (; bytes - done >= sizeof sums; done += sizeof sums) add(sums, data + done, sizeof sums);
  if (done < bytes) add(sums, data + done, bytes - done);
  uint64_t total = bytes;
  for (const uint64_t sum : sums) total = mix(total, sum);
  return total;
}

}  // namespace ringreduce
