// The door between NumPy arrays and the engine's tensors.
#pragma once

#include <nanobind/nanobind.h>

#include "operations/operation.h"

namespace ringreduce {

void import_numpy();

// The native type of a numpy.dtype, if it has one.
std::optional<DType> native_dtype(nanobind::handle dtype);

// A contiguous float32 array as a 16-bit `dtype`, or the reverse, many times faster than astype.
// None for anything else.
nanobind::object convert_floats(nanobind::handle array, nanobind::handle dtype);

// Of the bytes of an array, in C order.
uint64_t checksum_of(nanobind::handle array);

// An array over memory that `owner` keeps alive. The strides count elements.
nanobind::object array_over(uintptr_t address, nanobind::handle dtype, nanobind::tuple shape,
                            nanobind::tuple strides, nanobind::handle owner);
// An array of uint8, which keeps `memory`.
nanobind::object bytes_over(std::shared_ptr<std::byte> memory, size_t bytes);

// The arrays of one operation, kept alive while the engine may touch them.
class Arrays {
 public:
  // Adds an array, or a list or tuple of arrays, to `operation`. Returns false unless all are
  // *plain*: exactly ndarray, C-contiguous, of a type that the operation takes and, in place,
  // writable and not overlapping. Python converts or explains everything else.
  bool attach(Operation& operation, nanobind::handle arrays, bool grouped, bool in_place,
              DType float32_as);

  // The result of the finished operation: an array, or a list if it was grouped. An alltoall
  // gives a pair, with the row at which each source starts.
  nanobind::object result(Operation& operation);

 private:
  nanobind::object attach_one(Operation& operation, nanobind::handle array, bool in_place);
  // A call's large results share one block, which a loop's next call gets back.
  void reserve_block(const nanobind::tuple& inputs);
  nanobind::object new_result(nanobind::handle array);

  nanobind::object block_;
  std::byte* unused_ = nullptr;  // of the block
  nanobind::object inputs_;      // an array or a tuple
  nanobind::object outputs_;     // an array or a list
  bool grouped_ = false;
  DType float32_as_ = DType::kFloat32;  // the type in which float32 travels
};

}  // namespace ringreduce
