#include "engine/operation.h"

#include <algorithm>

#include "engine/wire.h"
#include "kernels/identity.h"

namespace ringreduce {
namespace {

constexpr char kUnnamed = 0x7F;  // in place of the kind
constexpr uint64_t kRefused = 1, kJoinable = 2, kOnGpu = 4;

}  // namespace

std::string unnamed_key(uint64_t number) {
  std::string key(1, kUnnamed);
  put_number(key, number);
  return key;
}

std::optional<uint64_t> number_in(std::string_view key) {
  if (key[0] != kUnnamed) return std::nullopt;
  return Reader(key.substr(1)).number();
}

std::optional<std::string_view> name_in(std::string_view key) {
  if (key[0] == kUnnamed || is_join(key)) return std::nullopt;
  return key.substr(1);
}

Operation::Operation(const Request& request, std::optional<std::string_view> name)
    : kind(request.kind),
      op(request.op),
      root(request.root),
      refused(request.refused),
      on_gpu(request.on_gpu),
      named(name.has_value()) {
  if (name || kind == Kind::kJoin) {
    key.push_back(static_cast<char>(kind));
    key.append(name.value_or(""));
  }
  put_number(signature, static_cast<uint64_t>(kind));
  put_number(signature, static_cast<uint64_t>(op));
  put_number(signature, root);
  put_text(signature, request.detail);
  put_number(signature,
             request.refused * kRefused | request.joinable * kJoinable | on_gpu * kOnGpu);
}

void Operation::add_tensor(const void* input, void* output, DType dtype, const intptr_t* shape,
                           int ndim) {
  const int first_compared = is_uneven(kind) && ndim > 0 ? 1 : 0;
  put_number(signature, static_cast<uint64_t>(dtype));
  put_number(signature, ndim - first_compared);
  for (int axis = first_compared; axis < ndim; ++axis) put_number(signature, shape[axis]);

  const size_t row_count = ndim > 0 ? shape[0] : 1;
  size_t row_length = 1;
  for (int axis = 1; axis < ndim; ++axis) row_length *= shape[axis];
  if (changes_rows(kind)) rows.push_back({row_count, row_length * info(dtype).bytes});
  tensors.push_back({static_cast<const std::byte*>(input), static_cast<std::byte*>(output),
                     row_count * row_length, dtype});
  bytes += tensors.back().bytes();
}

OperationPtr Operation::stand_in(const Signature& signature) {
  auto operation = std::make_shared<Operation>(signature.request, std::nullopt);
  for (auto [dtype, shape] : signature.tensors) {
    if (is_uneven(operation->kind)) shape.insert(shape.begin(), 0);
    operation->add_tensor(nullptr, nullptr, dtype, shape.data(), static_cast<int>(shape.size()));
    if (operation->on_gpu) continue;
    Tensor& tensor = operation->tensors.back();
    tensor.input = tensor.output =
        operation->own_memory_.emplace_back(allocate_buffer(tensor.bytes())).get();
    fill_identity(dtype, operation->op, tensor.output, tensor.count);
  }
  return operation;
}

void Operation::detach() {
  if (on_gpu) return;
  location.clear();
  for (Tensor& tensor : tensors) {
    std::byte* copy = own_memory_.emplace_back(allocate_buffer(tensor.bytes_in_memory())).get();
    std::copy_n(tensor.input, tensor.bytes_in_memory(), copy);
    tensor.input = tensor.output = copy;
  }
}

Signature::Signature(std::string_view encoded) {
  Reader reader(encoded);
  request.kind = static_cast<Kind>(reader.number());
  request.op = static_cast<Op>(reader.number());
  request.root = static_cast<int>(reader.number());
  request.detail = reader.text();
  const uint64_t flags = reader.number();
  request.refused = flags & kRefused;
  request.joinable = flags & kJoinable;
  request.on_gpu = flags & kOnGpu;
  while (!reader.empty()) {
    TensorType& tensor = tensors.emplace_back();
    tensor.dtype = static_cast<DType>(reader.number());
    tensor.shape.resize(reader.number());
    for (intptr_t& extent : tensor.shape) extent = reader.number();
  }
}

}  // namespace ringreduce
