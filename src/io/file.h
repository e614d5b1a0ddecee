#pragma once

#include <tessera/error.h>

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>
#include <string_view>

#include "src/layout/json.h"

namespace tessera {

// The most bytes of a file that is read whole, unless its reader says otherwise.
inline constexpr std::int64_t kLongestWholeFile = 100'000'000;

// An open file. Errors name its path and the system's reason.
class File {
 public:
  // `mode` is that of `fopen`.
  File(std::string path, const char* mode);
  // For reading at any place. Refuses a folder or a pipe, without waiting for its writer.
  static File regular(std::string path);

  const std::string& path() const { return path_; }
  std::int64_t size() const;
  // Throws unless all `count` bytes are there.
  void read_at(std::int64_t offset, void* bytes, std::int64_t count) const;
  // From the current position to the end, also of a pipe. Throws beyond `most` bytes.
  std::string read_rest(std::int64_t most = kLongestWholeFile);
  void write(std::string_view bytes);
  // Threads and processes may write different ranges at once.
  void write_at(std::int64_t offset, const void* bytes, std::int64_t count) const;
  // Starts sending what has been written to the disk, and returns when all of it is there.
  void start_sync() const;
  void sync() const;
  // Locks the file for as long as it is open. False if another has locked it.
  bool try_lock() const;

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  void check(bool succeeded, std::string_view action) const;

  std::string path_;
  std::unique_ptr<std::FILE, Close> file_;
};

// A whole file of UTF-8 text, without its byte-order mark.
std::string read_text_file(const std::string& path, std::int64_t most = kLongestWholeFile);

// Writes a small file that appears whole or not at all, and never through a link of that name.
void replace_file(const std::string& path, std::string_view bytes);

// Whether JSON can hold it.
bool is_utf8(const std::string& text);

struct TextLine {
  int number;
  std::string text;
};

// The lines of a file of UTF-8 text that are not blank, without the spaces at their ends.
std::vector<TextLine> read_lines(const std::string& path,
                                 std::int64_t most_bytes = kLongestWholeFile);

struct JsonLine {
  std::string place;  // `file:line`.
  Json value;
};

// A file of UTF-8 text with one value on each line that is not blank.
std::vector<JsonLine> read_json_lines(const std::string& path);

// Runs `body`, whose errors then start with `place`: a file, or a line of one.
template <class Function>
decltype(auto) at_place(std::string_view place, const Function& body) {
  try {
    return body();
  } catch (const Error& error) {
    fail("{}: {}", place, error.what());
  }
}

}  // namespace tessera
