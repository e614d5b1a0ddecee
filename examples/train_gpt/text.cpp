#include "text.h"

#include <sys/stat.h>
#include <tessera/error.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <fstream>
#include <sstream>

#include "story.h"

namespace ts = tessera;

namespace {

std::unique_ptr<std::istream> open_file(const std::string& path) {
  struct stat status = {};
  // Checked first, because opening a pipe would wait for a writer.
  if (stat(path.c_str(), &status) == 0) {
    ts::require(S_ISREG(status.st_mode), "--data needs a file, but '{}' is {}", path,
                S_ISDIR(status.st_mode) ? "a directory" : "a pipe or a device");
  }
  auto file = std::make_unique<std::ifstream>(path, std::ios::binary);
  if (!*file) ts::fail("cannot read the data file '{}': {}", path, std::strerror(errno));
  return file;
}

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

Text::Text(const std::optional<std::string>& path, std::int64_t context)
    : name_(path ? "'" + *path + "'" : "the built-in story"),
      stream_(path ? open_file(*path) : std::make_unique<std::istringstream>(kStory)),
      size_(std::max<std::int64_t>(0, stream_->seekg(0, std::ios::end).tellg())) {
  ts::require(size_ > context,
              "{} is too short: it has {} bytes, and --context {} needs at least {}", name_, size_,
              context, context + 1);
}

std::string Text::read(std::int64_t start, std::int64_t length) {
  std::string bytes(length, '\0');
  ts::require(stream_->seekg(start).read(bytes.data(), length).good(),
              "cannot read {} at byte {}: has it changed since training began?", name_, start);
  return bytes;
}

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
