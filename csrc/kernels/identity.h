#pragma once

#include "kernels/types.h"

namespace ringreduce {

// Fills `count` elements with the value that `op` ignores. For an average that is zero.
void fill_identity(DType dtype, Op op, std::byte* data, size_t count);

}  // namespace ringreduce
