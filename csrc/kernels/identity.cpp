#include "kernels/identity.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace ringreduce {
namespace {

template <class T>
void fill(Op op, std::byte* data, size_t count, T one, T highest, T lowest) {
  const T value = op == Op::kProduct ? one : op == Op::kMin ? highest : lowest;
  std::fill_n(reinterpret_cast<T*>(data), count, value);
}

template <class T>
void fill(Op op, std::byte* data, size_t count) {
  using Limits = std::numeric_limits<T>;
  if constexpr (Limits::has_infinity) {
    fill<T>(op, data, count, 1, Limits::infinity(), -Limits::infinity());
  } else {
    fill<T>(op, data, count, 1, Limits::max(), Limits::min());
  }
}

}  // namespace

void fill_identity(DType dtype, Op op, std::byte* data, size_t count) {
  if (op == Op::kSum || op == Op::kAverage || op == Op::kAdasum) {
    std::memset(data, 0, count * info(dtype).bytes);
    return;
  }
  switch (dtype) {
    case DType::kBool:
      return fill<bool>(op, data, count);
    case DType::kInt8:
      return fill<int8_t>(op, data, count);
    case DType::kUInt8:
      return fill<uint8_t>(op, data, count);
    case DType::kInt16:
      return fill<int16_t>(op, data, count);
    case DType::kUInt16:
      return fill<uint16_t>(op, data, count);
    case DType::kInt32:
      return fill<int32_t>(op, data, count);
    case DType::kUInt32:
      return fill<uint32_t>(op, data, count);
    case DType::kInt64:
      return fill<int64_t>(op, data, count);
    case DType::kUInt64:
      return fill<uint64_t>(op, data, count);
    case DType::kFloat16:
      return fill<uint16_t>(op, data, count, 0x3C00, 0x7C00, 0xFC00);
    case DType::kBFloat16:
      return fill<uint16_t>(op, data, count, 0x3F80, 0x7F80, 0xFF80);
    case DType::kFloat32:
      return fill<float>(op, data, count);
    case DType::kFloat64:
      return fill<double>(op, data, count);
    case DType::kLongDouble:
      return fill<long double>(op, data, count);
    case DType::kComplex64:
    case DType::kComplex128:
    case DType::kComplexLongDouble:
      return;  // Complex numbers are only summed or averaged.
  }
}

}  // namespace ringreduce
