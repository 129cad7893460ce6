// The 128-bit vectors that every x86-64 and AArch64 CPU has.
#define RINGREDUCE_VECTOR_BYTES 16
#include "kernels/adasum_loops.h"

namespace ringreduce {
#if defined(__x86_64__)
extern const InstructionSet kBaseline{"sse2", kernels,  copy,           hand_over,
                                      stream, exchange, convert_floats, adasum_kernels};
#elif defined(__aarch64__)
extern const InstructionSet kBaseline{"neon", kernels,  copy,           hand_over,
                                      stream, exchange, convert_floats, adasum_kernels};
#else
extern const InstructionSet kBaseline{"generic", kernels,  copy,           hand_over,
                                      stream,    exchange, convert_floats, adasum_kernels};
#endif
}  // namespace ringreduce
