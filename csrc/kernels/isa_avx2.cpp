#if defined(__x86_64__)
#include "kernels/prelude.h"

#define RINGREDUCE_VECTOR_BYTES 32
RINGREDUCE_BEGIN_TARGET("avx2,f16c")
#include "kernels/adasum_loops.h"
RINGREDUCE_END_TARGET

namespace ringreduce {
extern const InstructionSet kAvx2{"avx2", kernels,  copy,           hand_over,
                                  stream, exchange, convert_floats, adasum_kernels};
}
#endif
