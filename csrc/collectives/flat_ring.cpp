// One ring over all ranks, ordered host by host so that it crosses the network as seldom as it can.
#include "collectives/collective.h"
#include "links/link_view.h"
#include "ring/ring.h"

namespace ringreduce {
namespace {

class FlatRing final : public Collective {
 public:
  explicit FlatRing(const Transport& transport)
      : hosts_(transport.hosts),
        size_(hosts_.size()),
        shared_memory_(transport.shared_memory),
        host_by_host_(transport.data, hosts_.in_order()),
        ring_(hosts_.count() > 1 ? host_by_host_ : *transport.data, shared_memory_ && size_ == 2) {}

  void start(const Batch& batch) override {
    for (const OperationPtr& operation : batch) {
      for (size_t index = 0; index < operation->tensors.size(); ++index) add(*operation, index);
    }
    ring_.start();
  }

  bool advance() override { return ring_.advance(); }
  bool done() const override { return ring_.done(); }

 private:
  void add(const Operation& operation, size_t index) {
    const Tensor& tensor = operation.tensors[index];
    if (!reduces(operation.kind)) {
      for (int origin = 0; origin < size_; ++origin) {
        const auto [output, bytes] = operation.contribution_of(origin, index);
        ring_.add_spread(hosts_.place_of(origin), tensor.input, output, bytes);
      }
      return;
    }
    const Reduction how(tensor.dtype, operation.op, size_, shared_memory_);
    if (operation.kind == Kind::kAllreduce) {
      return ring_.add_reduction(how, tensor.input, tensor.output, tensor.count);
    }
    const ResultRows& rows = operation.rows[index];
    for (int owner = 0; owner < size_; ++owner) {
      const Range share = segment_of(rows.in_input, owner, size_);
      ring_.add_scatter(how, hosts_.place_of(owner), tensor.input + share.first * rows.bytes_each,
                        rows.start_of(0), share.count * rows.bytes_each / how.element_bytes());
    }
  }

  const Hosts& hosts_;
  const int size_;
  const bool shared_memory_;
  LinkView host_by_host_;
  Ring ring_;
};

}  // namespace

std::unique_ptr<Collective> make_flat_ring(const Transport& transport) {
  return std::make_unique<FlatRing>(transport);
}

}  // namespace ringreduce
