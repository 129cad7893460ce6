// The loops that touch every element, compiled once for each instruction set.
#pragma once

#include <vector>

#include "kernels/types.h"

namespace ringreduce {

// A step of an average: (partial * `partial` + input * `input`) / `divisor`.
struct Weights {
  double partial = 1;
  double input = 1;
  double divisor = 1;
  bool divisor_is_power_of_two = true;  // Multiplying by its inverse then gives the same bits.
};

// No pointer need be aligned. `input` may equal `output`.
using Kernel = void (*)(const std::byte* input, std::byte* partial, std::byte* output, size_t count,
                        const Weights& weights);

// A reduction visits each rank's input once, carrying a partial result from one to the next.
struct Kernels {
  Kernel start = nullptr;    // partial = input
  Kernel fold = nullptr;     // partial = partial op input
  Kernel finish = nullptr;   // as fold, with the result in both `partial` and `output`
  size_t partial_bytes = 0;  // for each element
};

// These compute in float64. They are null unless the dtype is a real float of at most 64 bits.
struct AdasumKernels {
  // Adds a.b, a.a and b.b to the three `sums`.
  void (*dots)(const std::byte* a, const std::byte* b, size_t count, double* sums) = nullptr;
  // `output` may equal `a` or `b`.
  void (*mix)(const std::byte* a, double of_a, const std::byte* b, double of_b, std::byte* output,
              size_t count) = nullptr;
};

struct InstructionSet {
  const char* name;
  // With `wide`, the partial result of a 16-bit float is a float32. The kernels are null if `op`
  // does not apply to `dtype`.
  Kernels (*kernels)(DType dtype, Op op, bool wide);
  // This is quicker than memcpy on cache lines that another core wrote last.
  void (*copy)(const std::byte* from, std::byte* to, size_t bytes);
  // This copy is for memory that another core has read last, and is about to read again.
  void (*hand_over)(const std::byte* from, std::byte* to, size_t bytes);
  // This copy bypasses the cache, and so need not read what it overwrites.
  void (*stream)(const std::byte* from, std::byte* to, size_t bytes);
  // Copies `packet` to `output`, and `input` to `packet`, in one pass.
  void (*exchange)(const std::byte* input, std::byte* packet, std::byte* output, size_t bytes);
  // Converts float32 to a 16-bit float, or back.
  void (*convert)(DType from_type, const std::byte* from, DType to_type, std::byte* to,
                  size_t count);
  AdasumKernels (*adasum)(DType dtype);
};

// Lists what this CPU can run, from the scalar reference to the widest. All give the same bits.
std::vector<const InstructionSet*> available_instruction_sets();
const InstructionSet& best_instruction_set();

// Is hand_over() so quick that copying twice through shared memory beats a system call's one copy?
bool hands_over_quickly();

bool can_reduce(DType dtype, Op op);

// Restores IEEE rounding and subnormals while it lives. A library that turned on flush-to-zero in
// one rank would otherwise give that rank different bits.
class StandardFloatMode {
 public:
  StandardFloatMode();
  ~StandardFloatMode();
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

 private:
  uint64_t saved_;
};

}  // namespace ringreduce
