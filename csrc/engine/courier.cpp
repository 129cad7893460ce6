#include "engine/courier.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "collectives/choose.h"
#include "operations/wire.h"

namespace ringreduce {
namespace {

constexpr size_t kLargestEnclosed = 2 << 10;
constexpr size_t kBytesPerRead = 4 << 20;

std::string numbered(uint64_t id) {
  std::string text;
  put_number(text, id);
  return text;
}

// The tag is the first of a call's terms.
std::string_view tag_in(std::string_view signature) {
  Reader terms(Signature(signature).request.terms);
  return terms.empty() ? "" : terms.text();
}

bool agree(const Signature& sent, const Signature& expected) {
  const auto same = [](auto& a, auto& b) { return a.dtype == b.dtype && a.shape == b.shape; };
  return sent.request.terms == expected.request.terms &&
         std::equal(sent.tensors.begin(), sent.tensors.end(), expected.tensors.begin(),
                    expected.tensors.end(), same);
}

template <class List, class Condition>
auto first_in(List& list, Condition condition) {
  return std::find_if(list.begin(), list.end(), condition);
}

}  // namespace

void Courier::add(OperationPtr operation) {
  ++unfinished_;
  if (operation->kind == Kind::kSend) {
    std::string text = numbered(next_id_);
    put_text(text, operation->signature);
    if (operation->bytes > 0 && operation->bytes <= kLargestEnclosed) {
      text.append(reinterpret_cast<const char*>(operation->tensors[0].input), operation->bytes);
    }
    letters_.push_back({operation->root, kOffer, std::move(text)});
    return offered_.push_back({std::move(operation), next_id_++});
  }
  const auto offer = first_in(offers_, [&](const Offer& each) {
    return operation->accepts(each.sender, link_.size()) &&
           tag_in(each.signature) == tag_in(operation->signature);
  });
  if (offer == offers_.end()) return receives_.push_back(std::move(operation));
  pair_up(std::move(operation), *offer);
  offers_.erase(offer);
}

bool Courier::advance() {
  bool moved = false;
  for (int peer = link_.has_mail() ? 0 : link_.size(); peer < link_.size(); ++peer) {
    const auto packet = peer == link_.rank() ? std::nullopt : link_.try_receive(peer);
    if (!packet) continue;
    take(peer, *packet);
    link_.release(*packet);
    moved = true;
  }
  moved |= read_data();
  moved |= send_letters();
  moved |= send_data();
  link_.flush();
  steps_ += moved;
  return moved;
}

bool Courier::is_read(const Operation& operation) const {
  return operation.bytes >= kSmallestRead && link_.can_read_peers();
}

bool Courier::send_letters() {
  const size_t before = letters_.size();
  for (std::optional<Packet> packet; !letters_.empty() && (packet = link_.try_acquire());) {
    const Letter& letter = letters_.front();
    packet->size = static_cast<uint32_t>(letter.text.size());
    packet->tag = letter.word;
    std::memcpy(packet->data, letter.text.data(), packet->size);
    link_.send(letter.peer, *packet);
    if (letter.ends) end(*letter.ends, letter.status);
    letters_.pop_front();
  }
  return letters_.size() < before;
}

bool Courier::send_data() {
  std::optional<Packet> packet = leaving_.empty() ? std::nullopt : link_.try_acquire();
  if (!packet) return false;
  Transfer& transfer = leaving_.front();
  const Operation& send = *transfer.operation;
  packet->size = static_cast<uint32_t>(std::min(send.bytes - transfer.moved, link_.packet_bytes()));
  packet->tag = kData;
  std::memcpy(packet->data, send.tensors[0].input + transfer.moved, packet->size);
  link_.send(send.peer, *packet);
  transfer.moved += packet->size;
  if (transfer.moved == send.bytes) offered_.splice(offered_.begin(), leaving_, leaving_.begin());
  return true;
}

bool Courier::read_data() {
  const auto transfer = first_in(arriving_, [](const Transfer& each) { return each.address; });
  if (transfer == arriving_.end()) return false;
  const Operation& receive = *transfer->operation;
  const size_t bytes = std::min(receive.bytes - transfer->moved, kBytesPerRead);
  link_.read_peer(receive.peer, transfer->address + transfer->moved,
                  receive.tensors[0].output + transfer->moved, bytes);
  transfer->moved += bytes;
  finish_if_whole(transfer);
  return true;
}

void Courier::take(int peer, const Packet& packet) {
  Reader message({reinterpret_cast<const char*>(packet.data), packet.size});
  if (packet.tag == kData) return take_data(peer, message.rest());
  const uint64_t id = message.number();
  if (packet.tag == kAddress) {
    const auto transfer = first_in(arriving_, [&](const Transfer& each) {
      return each.operation->peer == peer && each.id == id;
    });
    if (transfer != arriving_.end()) transfer->address = message.number();
    return;
  }
  if (packet.tag != kOffer) return take_answer(peer, Word{packet.tag}, id, message.rest());
  Offer offer{peer, id, std::string(message.text()), std::string(message.rest())};
  const auto receive = first_in(receives_, [&](const OperationPtr& each) {
    return each->accepts(peer, link_.size()) && tag_in(each->signature) == tag_in(offer.signature);
  });
  if (receive == receives_.end()) return offers_.push_back(std::move(offer));
  pair_up(std::move(*receive), offer);
  receives_.erase(receive);
}

// A sender serves a rank's requests in their order, so the data is for the earliest.
void Courier::take_data(int peer, std::string_view data) {
  const auto transfer = first_in(arriving_, [&](const Transfer& each) {
    return each.operation->peer == peer && !is_read(*each.operation);
  });
  if (transfer == arriving_.end()) return;  // This rank has given it up.
  const Tensor& tensor = transfer->operation->tensors[0];
  const size_t bytes = std::min(data.size(), tensor.bytes() - transfer->moved);
  std::memcpy(tensor.output + transfer->moved, data.data(), bytes);
  transfer->moved += bytes;
  finish_if_whole(transfer);
}

void Courier::take_answer(int peer, Word word, uint64_t id, std::string_view signature) {
  const auto transfer = first_in(offered_, [&](const Transfer& each) { return each.id == id; });
  if (transfer == offered_.end()) return;
  Operation& send = *transfer->operation;
  send.peer = peer;
  if (word != kWanted) {
    if (word == kRefusal) send.signatures_by_rank = {send.signature, std::string(signature)};
    end(send, word == kRefusal ? Status::kMismatch : Status::kDone);
    offered_.erase(transfer);
  } else if (is_read(send)) {
    const auto address = reinterpret_cast<uintptr_t>(send.tensors[0].input);
    letters_.push_back({peer, kAddress, numbered(id) + numbered(address)});
  } else {
    leaving_.splice(leaving_.end(), offered_, transfer);
  }
}

void Courier::pair_up(OperationPtr receive, const Offer& offer) {
  receive->peer = offer.sender;
  if (!agree(Signature(offer.signature), Signature(receive->signature))) {
    receive->signatures_by_rank = {offer.signature, receive->signature};
    return letters_.push_back({offer.sender, kRefusal, numbered(offer.id) + receive->signature,
                               receive, Status::kMismatch});
  }
  const size_t enclosed = std::min(offer.data.size(), receive->bytes);
  if (enclosed > 0) std::memcpy(receive->tensors[0].output, offer.data.data(), enclosed);
  if (enclosed < receive->bytes) letters_.push_back({offer.sender, kWanted, numbered(offer.id)});
  finish_if_whole(arriving_.insert(arriving_.end(), {std::move(receive), offer.id, enclosed}));
}

void Courier::finish_if_whole(std::list<Transfer>::iterator transfer) {
  const OperationPtr& receive = transfer->operation;
  if (transfer->moved < receive->bytes) return;
  letters_.push_back({receive->peer, kReceipt, numbered(transfer->id), receive});
  arriving_.erase(transfer);
}

void Courier::end(Operation& operation, Status status) {
  --unfinished_;
  on_end_(operation, status);
}

std::vector<OperationPtr> Courier::take_unfinished() {
  if (!offered_.empty()) link_.forbid_reads();
  std::vector<OperationPtr> operations(receives_.begin(), receives_.end());
  receives_.clear();
  for (auto* transfers : {&offered_, &leaving_, &arriving_}) {
    for (Transfer& each : std::exchange(*transfers, {})) operations.push_back(each.operation);
  }
  for (Letter& letter : std::exchange(letters_, {})) {
    if (letter.ends) operations.push_back(letter.ends);
  }
  has_given_up_ |= std::exchange(unfinished_, 0) > 0;
  return operations;
}

}  // namespace ringreduce
