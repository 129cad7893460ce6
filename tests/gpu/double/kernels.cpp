// ringreduce's own CUDA kernels, compiled for the CPU. Their threads run one after another.
#include <cstring>

#define __device__ static
#define __global__

static struct {
  unsigned x;
} gridDim, blockDim, blockIdx, threadIdx;

template <class To, class From>
static To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

static int __float_as_int(float value) { return bits_as<int>(value); }
static float __int_as_float(int bits) { return bits_as<float>(bits); }
static long long __double_as_longlong(double value) { return bits_as<long long>(value); }
static double __longlong_as_double(long long bits) { return bits_as<double>(bits); }
static float half_to_float(unsigned short half) { return bits_as<_Float16>(half); }
static unsigned short float_to_half(float value) {
  return bits_as<unsigned short>(static_cast<_Float16>(value));
}
static void atomicAdd(unsigned long long* sum, unsigned long long value) { *sum += value; }

#include "ringreduce/gpu/kernels.cu"

template <class Body>
static void for_each_thread(unsigned blocks, unsigned threads, Body body) {
  gridDim.x = blocks;
  blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {  // backwards, since no order is promised
    for (threadIdx.x = threads; threadIdx.x-- > 0;) body();
  }
}

extern "C" void run_convert(unsigned blocks, unsigned threads, Piece* pieces, uint64 count) {
  for_each_thread(blocks, threads, [=] { convert(pieces, count); });
}

extern "C" void run_checksum(unsigned blocks, unsigned threads, unsigned char* bytes, uint64 count,
                             uint64* sum) {
  for_each_thread(blocks, threads, [=] { checksum(bytes, count, sum); });
}
