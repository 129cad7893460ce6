// The interface of every algorithm that moves data between ranks. Each has one file here.
#pragma once

#include "links/link.h"
#include "operations/operation.h"

namespace ringreduce {

// Matched operations of one kind that are moved together. Ranks may differ in the size of an
// allgather or an alltoall, so such an operation is always alone in its batch.
using Batch = std::vector<OperationPtr>;

// Every rank starts the same batches in the same order, one at a time.
class Collective {
 public:
  virtual ~Collective() = default;

  virtual void start(const Batch& batch) = 0;
  // Does a bounded amount of work without blocking, and says whether there was any.
  virtual bool advance() = 0;
  virtual bool done() const = 0;
  // Ask after done(). If true, no rank has touched the batch, and another algorithm must run it.
  virtual bool declined() const { return false; }
};

// The transport must outlive what these return.
std::unique_ptr<Collective> make_flat_ring(const Transport& transport);
std::unique_ptr<Collective> make_two_level_ring(const Transport& transport);
std::unique_ptr<Collective> make_two_level_steps(const Transport& transport);
std::unique_ptr<Collective> make_two_level_scatter(const Transport& transport);
std::unique_ptr<Collective> make_two_level_spread(const Transport& transport);
std::unique_ptr<Collective> make_adasum(const Transport& transport);
std::unique_ptr<Collective> make_staged(const Transport& transport);
std::unique_ptr<Collective> make_pairwise(const Transport& transport, size_t smallest_read);
std::unique_ptr<Collective> make_direct(const Transport& transport);

}  // namespace ringreduce
