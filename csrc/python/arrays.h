// Turns NumPy arrays into the engine's tensors, and its results into arrays.
#pragma once

#include <nanobind/nanobind.h>

#include "operations/operation.h"

namespace ringreduce {

void import_numpy();

// The native type of a numpy.dtype, if it has one.
std::optional<DType> native_dtype(nanobind::handle dtype);

// Converts a contiguous float32 array to a 16-bit `dtype`, or the reverse, many times faster than
// astype. Returns None for anything else.
nanobind::object convert_floats(nanobind::handle array, nanobind::handle dtype);

// The bytes are read in C order, whatever the array's layout.
uint64_t checksum_of(nanobind::handle array);

// An array over memory that `owner` keeps alive. The strides count elements.
nanobind::object array_over(uintptr_t address, nanobind::handle dtype, nanobind::tuple shape,
                            nanobind::tuple strides, nanobind::handle owner);
// Returns an array of uint8 that keeps `memory` alive.
nanobind::object bytes_over(std::shared_ptr<std::byte> memory, size_t bytes);

// The arrays of one operation, kept alive while the engine may touch them.
class Arrays {
 public:
  // Adds an array, or a list or tuple of arrays, to `operation`. Returns false unless all are
  // *plain*: exactly ndarray, C-contiguous, of a type that the operation takes and, in place,
  // writable and not overlapping. Python converts or explains everything else.
  bool attach(Operation& operation, nanobind::handle arrays, bool grouped, bool in_place,
              DType float32_as);

  // Has the rows of each of a grouped call's tensors written to a list of plain arrays: one for
  // all, or one for each source. If they fit, that tensor's result is None.
  bool attach_places(Operation& operation, nanobind::handle places);

  // The result of the finished operation: an array, or a list if it was grouped. An alltoall
  // gives a pair, with the row at which each source starts.
  nanobind::object result(Operation& operation);

 private:
  nanobind::object attach_one(Operation& operation, nanobind::handle array, bool in_place);
  // A call's large results share one block, so that a loop's next call can reuse it whole.
  void reserve_block(const nanobind::tuple& inputs);
  nanobind::object new_result(nanobind::handle array);

  nanobind::object block_;
  std::byte* unused_ = nullptr;  // The unused part of the block starts here.
  nanobind::object inputs_;      // This is a tuple if the call is grouped.
  nanobind::object outputs_;     // This is a list if the call is grouped.
  nanobind::object places_;
  bool grouped_ = false;
  DType float32_as_ = DType::kFloat32;  // Arrays of float32 travel in this type.
};

// Returns the length of a NumPy array's first dimension, and 0 for anything else.
size_t rows_in(nanobind::handle array);

}  // namespace ringreduce
