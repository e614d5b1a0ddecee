#pragma once

#include <cstdint>
#include <istream>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

// The text to learn. A file is read passage by passage, so it may be larger than memory.
class Text {
 public:
  // A file, or else the built-in story. Throws unless it is longer than `context`.
  Text(const std::optional<std::string>& path, std::int64_t context);

  const std::string& name() const { return name_; }
  std::int64_t size() const { return size_; }
  std::string read(std::int64_t start, std::int64_t length);

 private:
  std::string name_;
  std::unique_ptr<std::istream> stream_;
  std::int64_t size_ = 0;
};

// Safe for a terminal: control characters and bytes that are not UTF-8 become `\x1b` and the like.
std::string printable(std::string_view bytes);
