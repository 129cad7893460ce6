// One element at a time: the reference that the vector kernels are tested against.
#define RINGREDUCE_VECTOR_BYTES 0
#include "kernels/adasum_loops.h"

namespace ringreduce {
extern const InstructionSet kScalar{"scalar", kernels,  copy,           hand_over,
                                    stream,   exchange, convert_floats, adasum_kernels};
}
