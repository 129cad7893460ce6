#if defined(__x86_64__)
#include "kernels/prelude.h"

#define RINGREDUCE_VECTOR_BYTES 64
RINGREDUCE_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl")
#include "kernels/adasum_loops.h"
RINGREDUCE_END_TARGET

namespace ringreduce {
extern const InstructionSet kAvx512{"avx512", kernels,  copy,           hand_over,
                                    stream,   exchange, convert_floats, adasum_kernels};
}
#endif
