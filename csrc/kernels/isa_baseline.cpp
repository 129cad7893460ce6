// The 128-bit vectors that every x86-64 and AArch64 CPU has.
#define RINGREDUCE_VECTOR_BYTES 16
#include "kernels/loops.h"

namespace ringreduce {
#if defined(__x86_64__)
extern const InstructionSet kBaseline{"sse2", kernels,  copy,          hand_over,
                                      stream, exchange, convert_floats};
#elif defined(__aarch64__)
extern const InstructionSet kBaseline{"neon", kernels,  copy,          hand_over,
                                      stream, exchange, convert_floats};
#else
extern const InstructionSet kBaseline{"generic", kernels,  copy,          hand_over,
                                      stream,    exchange, convert_floats};
#endif
}  // namespace ringreduce
