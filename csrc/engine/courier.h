// Sends and receives between two ranks. It needs no rounds, so a rank that is busy or has left
// holds up nobody but its own partners.
//
// A sender makes an *offer*, which has the tensor's type and, if it is small, its data. The
// receiver pairs that with its earliest receive for the same sender and tag. It then refuses the
// offer, or asks for any data and at last sends a receipt. So no large message waits in a buffer.
#pragma once

#include <deque>
#include <functional>
#include <list>

#include "links/link.h"
#include "operations/operation.h"

namespace ringreduce {

class Courier {
 public:
  using Listener = std::function<void(Operation&, Status)>;

  Courier(Link& link, Listener on_end) : link_(link), on_end_(std::move(on_end)) {}

  // The operation's root is its peer. A receive from any rank has the number of ranks there.
  void add(OperationPtr operation);
  // Does a bounded amount of work without blocking, and says whether there was any.
  bool advance();
  bool idle() const { return unfinished_ == 0; }
  // Has it been paired, so that its memory may be in use?
  bool is_moving(const Operation& operation) const { return operation.peer >= 0; }
  uint64_t steps() const { return steps_; }

  // Will its last receipts arrive with no more calls? After giving up, it waits for nothing.
  bool flush() { return has_given_up_ || link_.flush(); }
  // Returns the unfinished operations, whose memory no rank touches from now on.
  std::vector<OperationPtr> take_unfinished();

 private:
  enum Word : uint32_t { kOffer, kRefusal, kWanted, kAddress, kData, kReceipt };

  // A short message that waits for a packet. Once it has gone, `ends` has this status.
  struct Letter {
    int peer;
    Word word;
    std::string text;
    OperationPtr ends = nullptr;
    Status status = Status::kDone;
  };

  struct Offer {
    int sender;
    uint64_t id;
    std::string signature, data;
  };

  struct Transfer {
    OperationPtr operation;
    uint64_t id;
    size_t moved = 0;
    uintptr_t address = 0;  // The receiver reads the sender's memory here.
  };

  bool is_read(const Operation& operation) const;
  bool send_letters();
  bool send_data();
  bool read_data();
  void take(int peer, const Packet& packet);
  void take_data(int peer, std::string_view data);
  void take_answer(int peer, Word word, uint64_t id, std::string_view signature);
  void pair_up(OperationPtr receive, const Offer& offer);
  void finish_if_whole(std::list<Transfer>::iterator arriving);
  void end(Operation& operation, Status status);

  Link& link_;
  Listener on_end_;
  std::deque<Letter> letters_;
  // A send moves from the first of these to the second while its data is being sent, and back.
  std::list<Transfer> offered_, leaving_;
  std::list<Offer> offers_;
  std::list<OperationPtr> receives_;
  std::list<Transfer> arriving_;
  uint64_t next_id_ = 0, steps_ = 0;
  size_t unfinished_ = 0;
  bool has_given_up_ = false;
};

}  // namespace ringreduce
