#include "python/arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

#include <algorithm>

#include "kernels/checksum.h"
#include "kernels/kernels.h"
#include "operations/buffer.h"

namespace nb = nanobind;

namespace ringreduce {
namespace {

constexpr size_t kLineBytes = 64;

std::optional<DType> dtype_of(PyArray_Descr* descr) {
  if (!PyArray_ISNBO(descr->byteorder)) return std::nullopt;
  switch (descr->type_num) {
    case NPY_BOOL:
      return DType::kBool;
    case NPY_BYTE:
      return DType::kInt8;
    case NPY_UBYTE:
      return DType::kUInt8;
    case NPY_SHORT:
      return DType::kInt16;
    case NPY_USHORT:
      return DType::kUInt16;
    case NPY_INT:
      return DType::kInt32;
    case NPY_UINT:
      return DType::kUInt32;
    case NPY_LONG:
      return sizeof(long) == 8 ? DType::kInt64 : DType::kInt32;
    case NPY_ULONG:
      return sizeof(long) == 8 ? DType::kUInt64 : DType::kUInt32;
    case NPY_LONGLONG:
      return DType::kInt64;
    case NPY_ULONGLONG:
      return DType::kUInt64;
    case NPY_HALF:
      return DType::kFloat16;
    case NPY_FLOAT:
      return DType::kFloat32;
    case NPY_DOUBLE:
      return DType::kFloat64;
    case NPY_LONGDOUBLE:
      return DType::kLongDouble;
    case NPY_CFLOAT:
      return DType::kComplex64;
    case NPY_CDOUBLE:
      return DType::kComplex128;
    case NPY_CLONGDOUBLE:
      return DType::kComplexLongDouble;
  }
  // ml_dtypes registers it at run time, so it has no fixed number.
  const std::string_view name = descr->typeobj->tp_name;
  if (name.substr(name.rfind('.') + 1) == "bfloat16") return DType::kBFloat16;
  return std::nullopt;
}

PyArrayObject* as_array(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

nb::object new_array(PyArray_Descr* descr, int ndim, const npy_intp* shape, void* data) {
  Py_INCREF(descr);
  PyObject* array = PyArray_NewFromDescr(&PyArray_Type, descr, ndim, shape, nullptr, data,
                                         data ? NPY_ARRAY_CARRAY : 0, nullptr);
  if (!array) throw nb::python_error();
  return nb::steal(array);
}

nb::object take_result(ResultRows& rows, PyArrayObject* input) {
  std::vector<npy_intp> shape(PyArray_DIMS(input), PyArray_DIMS(input) + PyArray_NDIM(input));
  shape.resize(std::max<size_t>(shape.size(), 1));
  shape[0] = rows.offsets.back();
  std::byte* data = rows.result.get();
  nb::capsule owner(data, free_buffer);
  static_cast<void>(rows.result.release());
  nb::object array =
      new_array(PyArray_DESCR(input), static_cast<int>(shape.size()), shape.data(), data);
  if (PyArray_SetBaseObject(as_array(array), owner.release().ptr()) < 0) throw nb::python_error();
  return array;
}

// A large result gets its input's offset in a cache line, so it may need one line more.
size_t room_for(PyArrayObject* input) {
  const size_t bytes = PyArray_NBYTES(input);
  return bytes < kSmallestKept ? 0 : (bytes + 2 * kLineBytes - 1) / kLineBytes * kLineBytes;
}

bool any_overlap(const std::vector<Tensor>& tensors) {
  std::vector<std::pair<uintptr_t, size_t>> spans;
  spans.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    const auto start = reinterpret_cast<uintptr_t>(tensor.input);
    if (tensor.count > 0) spans.emplace_back(start, tensor.bytes_in_memory());
  }
  std::sort(spans.begin(), spans.end());
  const auto overlap = [](auto& low, auto& high) { return low.first + low.second > high.first; };
  return std::adjacent_find(spans.begin(), spans.end(), overlap) != spans.end();
}

}  // namespace

void import_numpy() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

std::optional<DType> native_dtype(nb::handle dtype) {
  if (!PyArray_DescrCheck(dtype.ptr())) return std::nullopt;
  return dtype_of(reinterpret_cast<PyArray_Descr*>(dtype.ptr()));
}

size_t rows_in(nb::handle array) {
  const bool has_rows = PyArray_CheckExact(array.ptr()) && PyArray_NDIM(as_array(array)) > 0;
  return has_rows ? PyArray_DIM(as_array(array), 0) : 0;
}

void Arrays::reserve_block(const nb::tuple& inputs) {
  size_t bytes = 0;
  for (nb::handle array : inputs) {
    if (PyArray_CheckExact(array.ptr())) bytes += room_for(as_array(array));
  }
  if (bytes == 0) return;
  Buffer buffer = allocate_buffer(bytes);
  block_ = nb::capsule(buffer.get(), free_buffer);
  unused_ = buffer.release();
}

nb::object Arrays::new_result(nb::handle array) {
  PyArrayObject* input = as_array(array);
  const size_t room = room_for(input);
  if (room > 0 && !block_.is_valid()) reserve_block(nb::make_tuple(array));
  const uintptr_t shift = reinterpret_cast<uintptr_t>(PyArray_DATA(input)) % kLineBytes;
  std::byte* data = room > 0 ? unused_ + shift - shift % alignof(std::max_align_t) : nullptr;
  nb::object result =
      new_array(PyArray_DESCR(input), PyArray_NDIM(input), PyArray_DIMS(input), data);
  if (room == 0) return result;
  unused_ += room;
  if (PyArray_SetBaseObject(as_array(result), block_.inc_ref().ptr()) < 0) throw nb::python_error();
  return result;
}

// Returns the output array (the input, where there is none yet), or null if `array` is not plain.
nb::object Arrays::attach_one(Operation& operation, nb::handle array, bool in_place) {
  if (!PyArray_CheckExact(array.ptr())) return {};
  PyArrayObject* input = as_array(array);
  const std::optional<DType> dtype = dtype_of(PyArray_DESCR(input));
  if (!dtype || !PyArray_IS_C_CONTIGUOUS(input)) return {};
  if (in_place && !PyArray_ISWRITEABLE(input)) return {};
  if (reduces(operation.kind) && !can_reduce(*dtype, operation.op)) return {};
  if (operation.kind == Kind::kReducescatter && PyArray_NDIM(input) == 0) return {};
  nb::object output = in_place || changes_rows(operation.kind) || operation.kind == Kind::kSend
                          ? nb::borrow(array)
                          : new_result(array);
  const bool narrowed = dtype == DType::kFloat32 && float32_as_ != DType::kFloat32;
  operation.add_tensor(PyArray_DATA(input), PyArray_DATA(as_array(output)),
                       narrowed ? float32_as_ : *dtype, PyArray_DIMS(input), PyArray_NDIM(input));
  operation.tensors.back().narrowed = narrowed;
  return output;
}

bool Arrays::attach(Operation& operation, nb::handle arrays, bool grouped, bool in_place,
                    DType float32_as) {
  grouped_ = grouped;
  float32_as_ = float32_as;
  if (!grouped) {
    inputs_ = nb::borrow(arrays);
    outputs_ = attach_one(operation, arrays, in_place);
    return outputs_.is_valid();
  }
  if (!PyList_CheckExact(arrays.ptr()) && !PyTuple_CheckExact(arrays.ptr())) return false;
  const nb::tuple inputs(arrays);  // It is copied, since another thread could empty a list.
  if (!in_place && !changes_rows(operation.kind) && operation.kind != Kind::kSend)
    reserve_block(inputs);
  nb::list outputs;
  operation.tensors.reserve(inputs.size());
  for (nb::handle array : inputs) {
    const nb::object output = attach_one(operation, array, in_place);
    if (!output.is_valid()) return false;
    outputs.append(output);
  }
  inputs_ = inputs;
  outputs_ = outputs;
  return !(in_place && any_overlap(operation.tensors));
}

bool Arrays::attach_places(Operation& operation, nb::handle places) {
  nb::list held;
  for (size_t index = 0; index < operation.rows.size(); ++index) {
    for (nb::handle place : places[index]) {
      PyArrayObject* array = as_array(place);
      if (!PyArray_CheckExact(place.ptr()) || !PyArray_IS_C_CONTIGUOUS(array) ||
          !PyArray_ISWRITEABLE(array)) {
        return false;
      }
      operation.rows[index].places.push_back({static_cast<std::byte*>(PyArray_DATA(array)),
                                              static_cast<size_t>(PyArray_NBYTES(array))});
      held.append(place);
    }
    outputs_[index] = nb::none();
  }
  places_ = held;
  return true;
}

nb::object Arrays::result(Operation& operation) {
  for (size_t index = 0; index < operation.rows.size(); ++index) {
    ResultRows& rows = operation.rows[index];
    if (!rows.result) continue;  // An earlier call has taken it.
    if (grouped_) {
      outputs_[index] = take_result(rows, as_array(inputs_[index]));
    } else {
      outputs_ = take_result(rows, as_array(inputs_));
    }
  }
  if (operation.kind != Kind::kAlltoall) return outputs_;
  nb::list offsets;
  for (const size_t offset : operation.rows[0].offsets) offsets.append(offset);
  return nb::make_tuple(outputs_, offsets);
}

nb::object array_over(uintptr_t address, nb::handle dtype, nb::tuple shape, nb::tuple strides,
                      nb::handle owner) {
  constexpr size_t kMostAxes = 64;
  if (shape.size() > kMostAxes) throw nb::value_error("a tensor can have 64 dimensions at most");
  const auto itemsize = static_cast<npy_intp>(info(native_dtype(dtype).value()).bytes);
  npy_intp extents[kMostAxes], steps[kMostAxes];
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    extents[axis] = nb::cast<npy_intp>(shape[axis]);
    steps[axis] = nb::cast<npy_intp>(strides[axis]) * itemsize;
  }
  auto* descr = reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr());
  const nb::object array = nb::steal(PyArray_NewFromDescr(
      &PyArray_Type, descr, static_cast<int>(shape.size()), extents, address ? steps : nullptr,
      reinterpret_cast<void*>(address), address ? NPY_ARRAY_WRITEABLE : 0, nullptr));
  if (!array.is_valid()) throw nb::python_error();
  if (!address) {
    if (PyArray_SIZE(as_array(array)) > 0) throw nb::type_error("the tensor has no memory");
  } else if (PyArray_SetBaseObject(as_array(array), owner.inc_ref().ptr()) < 0) {
    throw nb::python_error();
  }
  return array;
}

nb::object bytes_over(std::shared_ptr<std::byte> memory, size_t bytes) {
  using Memory = std::shared_ptr<std::byte>;
  const auto address = reinterpret_cast<uintptr_t>(memory.get());
  const nb::capsule owner(new Memory(std::move(memory)),
                          [](void* held) noexcept { delete static_cast<Memory*>(held); });
  const nb::object dtype = nb::steal(reinterpret_cast<PyObject*>(PyArray_DescrFromType(NPY_UBYTE)));
  return array_over(address, dtype, nb::make_tuple(bytes), nb::make_tuple(1), owner);
}

uint64_t checksum_of(nb::handle array) {
  const nb::object plain = nb::steal(PyArray_FROM_OF(array.ptr(), NPY_ARRAY_C_CONTIGUOUS));
  if (!plain) throw nb::python_error();
  return checksum(static_cast<std::byte*>(PyArray_DATA(as_array(plain))),
                  PyArray_NBYTES(as_array(plain)));
}

nb::object convert_floats(nb::handle array, nb::handle dtype) {
  if (!PyArray_CheckExact(array.ptr()) || !PyArray_IS_C_CONTIGUOUS(as_array(array))) {
    return nb::none();
  }
  PyArrayObject* input = as_array(array);
  const std::optional<DType> from = dtype_of(PyArray_DESCR(input)), to = native_dtype(dtype);
  const bool narrows = from == DType::kFloat32 && to && is_half(*to);
  const bool widens = to == DType::kFloat32 && from && is_half(*from);
  if (!narrows && !widens) return nb::none();
  const nb::object output = new_array(reinterpret_cast<PyArray_Descr*>(dtype.ptr()),
                                      PyArray_NDIM(input), PyArray_DIMS(input), nullptr);
  const StandardFloatMode float_mode;
  best_instruction_set().convert(*from, static_cast<std::byte*>(PyArray_DATA(input)), *to,
                                 static_cast<std::byte*>(PyArray_DATA(as_array(output))),
                                 PyArray_SIZE(input));
  return output;
}

}  // namespace ringreduce
