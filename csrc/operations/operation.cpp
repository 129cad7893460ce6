#include "operations/operation.h"

#include <algorithm>

#include "kernels/identity.h"
#include "operations/wire.h"

namespace ringreduce {
namespace {

constexpr char kUnnamed = 0x7F;  // An unnamed key starts with this instead of a kind.
constexpr uint64_t kJoinable = 1, kOnGpu = 2, kRefusalShift = 2;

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
      refused(request.refusal != Refusal::kNone),
      on_gpu(request.on_gpu),
      named(name.has_value()) {
  if (name || kind == Kind::kJoin) {
    key.push_back(static_cast<char>(kind));
    key.append(name.value_or(""));
  }
  put_number(signature, static_cast<uint64_t>(kind));
  put_number(signature, static_cast<uint64_t>(op));
  put_number(signature, root);
  put_text(signature, request.terms);
  put_number(signature, request.joinable * kJoinable | on_gpu * kOnGpu |
                            static_cast<uint64_t>(request.refusal) << kRefusalShift);
  if (refused) put_text(signature, request.reason);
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

bool ResultRows::fits_places() const {
  if (places.size() == 1) return places[0].bytes == offsets.back() * bytes_each;
  if (places.size() + 1 != offsets.size()) return false;
  for (size_t source = 0; source < places.size(); ++source) {
    if (places[source].bytes != (offsets[source + 1] - offsets[source]) * bytes_each) return false;
  }
  return true;
}

Contribution Operation::contribution_of(int rank, size_t tensor) const {
  if (changes_rows(kind)) {
    const ResultRows& each = rows[tensor];
    const size_t first = each.offsets[rank], end = each.offsets[rank + 1];
    return {each.start_of(rank), (end - first) * each.bytes_each};
  }
  const bool gives_nothing = kind == Kind::kBroadcast && rank != root;
  return {tensors[tensor].output, gives_nothing ? 0 : tensors[tensor].bytes()};
}

size_t Operation::bytes_from(int rank) const {
  size_t total = 0;
  for (size_t index = 0; index < tensors.size(); ++index)
    total += contribution_of(rank, index).bytes;
  return total;
}

void Operation::detach() {
  if (on_gpu) return;
  location.clear();
  for (ResultRows& each : rows) each.places.clear();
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
  request.terms = reader.text();
  const uint64_t flags = reader.number();
  request.refusal = static_cast<Refusal>(flags >> kRefusalShift);
  if (request.refusal != Refusal::kNone) request.reason = reader.text();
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
