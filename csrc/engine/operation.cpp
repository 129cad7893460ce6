#include "engine/operation.h"

#include "engine/wire.h"

namespace ringreduce {
namespace {

// A named key starts with its kind.
constexpr char kUnnamed = 0x7F;

}  // namespace

const char* name_of(Kind kind) {
  constexpr const char* kNames[] = {"allreduce", "broadcast", "allgather", "barrier", "shutdown"};
  return kNames[static_cast<int>(kind)];
}

std::string unnamed_key(uint64_t number) {
  std::string key(1, kUnnamed);
  put_number(key, number);
  return key;
}

Operation::Operation(const Request& request, std::optional<std::string_view> name)
    : kind(request.kind), op(request.op), root(request.root) {
  if (name) key.assign(1, static_cast<char>(kind)).append(*name);
  put_number(signature, static_cast<uint64_t>(kind));
  put_number(signature, static_cast<uint64_t>(op));
  put_number(signature, root);
  put_text(signature, request.detail);
  put_number(signature, request.refused);
}

void Operation::add_tensor(const void* input, void* output, DType dtype, const intptr_t* shape,
                           int ndim) {
  const int free_dimensions = kind == Kind::kAllgather && ndim > 0 ? 1 : 0;
  put_number(signature, static_cast<uint64_t>(dtype));
  put_number(signature, ndim - free_dimensions);
  size_t count = 1;
  for (int axis = free_dimensions; axis < ndim; ++axis) {
    put_number(signature, shape[axis]);
    count *= shape[axis];
  }
  if (kind == Kind::kAllgather) {
    const size_t rows = ndim > 0 ? shape[0] : 1;
    gathered.push_back({rows, count * info(dtype).bytes, {}, nullptr});
    count *= rows;
  }
  tensors.push_back(
      {static_cast<const std::byte*>(input), static_cast<std::byte*>(output), count, dtype});
  bytes += tensors.back().bytes();
}

Signature::Signature(std::string_view encoded) {
  Reader reader(encoded);
  request.kind = static_cast<Kind>(reader.number());
  request.op = static_cast<Op>(reader.number());
  request.root = static_cast<int>(reader.number());
  request.detail = reader.text();
  request.refused = reader.number();
  while (!reader.empty()) {
    TensorType& tensor = tensors.emplace_back();
    tensor.dtype = static_cast<DType>(reader.number());
    tensor.shape.resize(reader.number());
    for (size_t& extent : tensor.shape) extent = reader.number();
  }
}

}  // namespace ringreduce
