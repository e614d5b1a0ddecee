#include "printable.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

namespace {

// The length of the printable character that `bytes` starts with, or 0.
int printable_length(std::string_view bytes) {
  const auto first = static_cast<unsigned char>(bytes[0]);
  if (first < 0x80) return (first >= ' ' && first <= '~') || first == '\n' || first == '\t' ? 1 : 0;
  const int length = std::countl_one(first);
  if (length < 2 || length > 4 || length > std::ssize(bytes)) return 0;
  char32_t code = first & (0x7f >> length);
  for (const char next : bytes.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  constexpr char32_t kLeast[] = {0xa0, 0x800, 0x10000};  // Below: controls and overlong forms.
  const bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= kLeast[length - 2] && code <= 0x10ffff && !is_surrogate ? length : 0;
}

}  // namespace

std::string printable(std::string_view bytes) {
  std::string shown;
  while (!bytes.empty()) {
    if (bytes.starts_with("\r\n")) bytes.remove_prefix(1);
    const int length = printable_length(bytes);
    shown += length > 0 ? std::string(bytes.substr(0, length))
                        : fmt::format("\\x{:02x}", static_cast<unsigned char>(bytes[0]));
    bytes.remove_prefix(std::max(length, 1));
  }
  return shown;
}

bool ends_unfinished(std::string_view bytes) {
  for (int back = 1; back <= std::min<std::ptrdiff_t>(3, std::ssize(bytes)); ++back) {
    const int length = std::countl_one(static_cast<unsigned char>(bytes[bytes.size() - back]));
    if (length != 1) return length > back || bytes.ends_with('\r');
  }
  return false;
}
