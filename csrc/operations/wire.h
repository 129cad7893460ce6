// The encoding of what ranks tell each other: variable-length integers and counted strings.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ringreduce {

inline void put_number(std::string& out, uint64_t number) {
  for (; number >= 0x80; number >>= 7) out.push_back(static_cast<char>(number | 0x80));
  out.push_back(static_cast<char>(number));
}

inline void put_text(std::string& out, std::string_view text) {
  put_number(out, text.size());
  out.append(text);
}

// Throws std::out_of_range if it runs past the end.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  std::string_view rest() const { return rest_; }

  // Moves to the end of `last_read`, which must have come from a copy of this reader.
  void skip_past(std::string_view last_read) {
    rest_.remove_prefix(last_read.data() + last_read.size() - rest_.data());
  }

  uint64_t number() {
    uint64_t number = 0;
    for (int shift = 0;; shift += 7) {
      const auto byte = static_cast<uint8_t>(rest_.at(0));
      rest_.remove_prefix(1);
      number |= uint64_t{byte & 0x7Fu} << (shift & 63);
      if (byte < 0x80) return number;
    }
  }

  std::string_view text() {
    const size_t length = number();
    const std::string_view text = rest_.substr(0, length);
    rest_ = rest_.substr(length);
    return text;
  }

 private:
  std::string_view rest_;
};

}  // namespace ringreduce
