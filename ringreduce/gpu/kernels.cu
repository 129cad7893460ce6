// The kernels of the GPU path. They include no header, so NVRTC needs no CUDA toolkit for them.

typedef unsigned long long uint64;

// kernels.py has the same list, layout and tile.
enum Type : int {
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kConstant,  // The "address" is the value of every element.
  kFloat16,
  kBFloat16,
  kFloat32,
  // These map floats to integers in order, with NaN at one end. NCCL's Min and Max would drop NaN.
  kNanLow32,
  kNanHigh32,
  kFloat64,
  kNanLow64,
  kNanHigh64,
};

// target = source / divisor * factor
struct Piece {
  uint64 source, target, count, first_block;
  double divisor, factor;
  Type source_type, target_type;
};

constexpr int kTile = 8192;  // elements for each block
constexpr int kInFlight = 4;

struct alignas(16) Bytes16 {
  uint64 low, high;
};

#ifdef __CUDA_ARCH__
__device__ float half_to_float(unsigned short half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

__device__ unsigned short float_to_half(float value) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}
#endif

__device__ unsigned short float_to_bfloat(float value) {
  const unsigned bits = __float_as_int(value);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Each is its own inverse.
__device__ int reorder(int bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }
__device__ long long reorder(long long bits) { return bits < 0 ? bits ^ 0x7FFFFFFFFFFFFFFF : bits; }

__device__ int ordered(float value, bool nan_is_low) {
  return reorder(value != value ? (nan_is_low ? -1 : 0x7FFFFFFF) : __float_as_int(value));
}

__device__ long long ordered(double value, bool nan_is_low) {
  const long long nan = nan_is_low ? -1 : 0x7FFFFFFFFFFFFFFF;
  return reorder(value != value ? nan : __double_as_longlong(value));
}

template <class T>
__device__ T& at(uint64 address, uint64 index) {
  return reinterpret_cast<T*>(address)[index];
}

template <class Value>
__device__ Value load(Type type, uint64 from, uint64 i) {
  switch (type) {
    case kInt8:
      return at<signed char>(from, i);
    case kUInt8:
      return at<unsigned char>(from, i);
    case kInt16:
      return at<short>(from, i);
    case kUInt16:
      return at<unsigned short>(from, i);
    case kInt32:
      return at<int>(from, i);
    case kUInt32:
      return at<unsigned>(from, i);
    case kInt64:
      return at<long long>(from, i);
    case kUInt64:
      return at<uint64>(from, i);
    case kConstant:
      return static_cast<long long>(from);
    case kFloat16:
      return half_to_float(at<unsigned short>(from, i));
    case kBFloat16:
      return __int_as_float(unsigned{at<unsigned short>(from, i)} << 16);
    case kFloat32:
      return at<float>(from, i);
    case kNanLow32:
    case kNanHigh32:
      return __int_as_float(reorder(at<int>(from, i)));
    case kFloat64:
      return at<double>(from, i);
    default:
      return __longlong_as_double(reorder(at<long long>(from, i)));
  }
}

__device__ void store(Type type, uint64 to, uint64 i, long long value) {
  switch (type) {
    case kInt8:
    case kUInt8:
      at<unsigned char>(to, i) = value;
      break;
    case kInt16:
    case kUInt16:
      at<unsigned short>(to, i) = value;
      break;
    case kInt32:
    case kUInt32:
      at<unsigned>(to, i) = value;
      break;
    default:
      at<long long>(to, i) = value;
  }
}

__device__ void store(Type type, uint64 to, uint64 i, float value) {
  switch (type) {
    case kFloat16:
      at<unsigned short>(to, i) = float_to_half(value);
      break;
    case kBFloat16:
      at<unsigned short>(to, i) = float_to_bfloat(value);
      break;
    case kFloat32:
      at<float>(to, i) = value;
      break;
    default:
      at<int>(to, i) = ordered(value, type == kNanLow32);
  }
}

__device__ void store(Type type, uint64 to, uint64 i, double value) {
  if (type < kFloat64) return store(type, to, i, static_cast<float>(value));
  if (type == kFloat64) {
    at<double>(to, i) = value;
  } else {
    at<long long>(to, i) = ordered(value, type == kNanLow64);
  }
}

// A thread writes only elements that it has read, so source and target may be the same.
template <class Value>
__device__ void convert_tile(const Piece& piece, uint64 begin, uint64 end) {
  const Value divisor = piece.divisor, factor = piece.factor;
  for (uint64 first = begin + threadIdx.x; first < end; first += kInFlight * blockDim.x) {
    Value values[kInFlight] = {};
    for (int k = 0; k < kInFlight; ++k) {
      const uint64 i = first + k * blockDim.x;
      if (i < end) values[k] = load<Value>(piece.source_type, piece.source, i);
    }
    for (int k = 0; k < kInFlight; ++k) {
      const uint64 i = first + k * blockDim.x;
      if (divisor != 1) values[k] /= divisor;
      if (factor != 1) values[k] *= factor;
      if (i < end) store(piece.target_type, piece.target, i, values[k]);
    }
  }
}

template <class Word>
__device__ void copy_tile(const Piece& piece, uint64 begin, uint64 end) {
  const uint64 words_end = end / sizeof(Word);
  for (uint64 i = begin / sizeof(Word) + threadIdx.x; i < words_end; i += blockDim.x) {
    at<Word>(piece.target, i) = at<Word>(piece.source, i);
  }
  const uint64 rest = words_end * sizeof(Word) + threadIdx.x;
  if (rest < end) at<char>(piece.target, rest) = at<char>(piece.source, rest);
}

// Packs, unpacks, scales and converts any number of tensors. A block does one tile of one piece.
extern "C" __global__ void convert(const Piece* pieces, uint64 piece_count) {
  uint64 low = 0;
  for (uint64 high = piece_count; high - low > 1;) {
    const uint64 middle = (low + high) / 2;
    (pieces[middle].first_block <= blockIdx.x ? low : high) = middle;
  }
  const Piece piece = pieces[low];
  const uint64 begin = (blockIdx.x - piece.first_block) * kTile;
  const uint64 end = piece.count - begin < kTile ? piece.count : begin + kTile;

  if (piece.source_type == kUInt8 && piece.target_type == kUInt8) {
    const uint64 addresses = piece.source | piece.target;
    if (addresses % 16 == 0) return copy_tile<Bytes16>(piece, begin, end);
    if (addresses % 4 == 0) return copy_tile<unsigned>(piece, begin, end);
    return copy_tile<char>(piece, begin, end);
  }
  if (piece.target_type < kConstant) return convert_tile<long long>(piece, begin, end);
  // Most GPUs are many times slower with doubles.
  if (piece.source_type < kFloat64 && piece.target_type < kFloat64 && piece.source_type > kUInt64) {
    return convert_tile<float>(piece, begin, end);
  }
  convert_tile<double>(piece, begin, end);
}

// Adds a hash of each byte and its position to `sum`, which gives the same in any order.
extern "C" __global__ void checksum(const unsigned char* bytes, uint64 count, uint64* sum) {
  uint64 own = 0;
  for (uint64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    uint64 hash = (i << 8 | bytes[i]) * 0x9E3779B97F4A7C15;
    hash = (hash ^ hash >> 32) * 0x9E3779B97F4A7C15;
    own += hash ^ hash >> 32;
  }
  atomicAdd(sum, own);
}
