#include "src/io/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "src/io/draft.h"
#include "src/layout/process.h"

namespace tessera {

std::string read_text_file(const std::string& path, std::int64_t most) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::string text = File(path, "rb").read_rest(most);
  require(!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF"),
          "'{}' is UTF-16: save it as UTF-8", path);
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

File::File(std::string path, const char* mode)
    : path_(std::move(path)), file_(std::fopen(path_.c_str(), mode)) {
  check(file_ != nullptr, "open");
}

File File::regular(std::string path) {
  struct stat status = {};
  require(stat(path.c_str(), &status) != 0 || S_ISREG(status.st_mode), "'{}' is {}", path,
          S_ISDIR(status.st_mode) ? "a folder, not a file" : "not a regular file");
  return {std::move(path), "rbe"};
}

void File::check(bool succeeded, std::string_view action) const {
  if (!succeeded) fail("cannot {} '{}': {}", action, path_, std::strerror(errno));
}

std::int64_t File::size() const {
  struct stat status = {};
  check(fstat(fileno(file_.get()), &status) == 0, "read");
  return status.st_size;
}

void File::read_at(std::int64_t offset, void* bytes, std::int64_t count) const {
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t more =
        pread(fileno(file_.get()), static_cast<char*>(bytes) + done, count - done, offset + done);
    check(more >= 0, "read");
    require(more > 0, "'{}' ends at byte {}, short of {}", path_, offset + done, offset + count);
    done += more;
  }
}

std::string File::read_rest(std::int64_t most) {
  require(size() <= most, "'{}' has {} bytes, and the limit is {}", path_, size(), most);
  std::string text;
  std::array<char, 1 << 16> block;
  while (const std::size_t count = std::fread(block.data(), 1, block.size(), file_.get())) {
    text.append(block.data(), count);
    require(std::ssize(text) <= most, "'{}' goes on beyond the limit of {} bytes", path_, most);
  }
  check(std::ferror(file_.get()) == 0, "read");
  return text;
}

void File::write(std::string_view bytes) {
  const std::size_t written = std::fwrite(bytes.data(), 1, bytes.size(), file_.get());
  check(written == bytes.size() && std::fflush(file_.get()) == 0, "write");
}

void replace_file(const std::string& path, std::string_view bytes) {
  at_place(fmt::format("cannot save '{}'", path), [&] {
    io::check_replaceable(path);
    if (!this_process.dry_run) io::Draft(path, bytes).publish();
  });
}

void File::write_at(std::int64_t offset, const void* bytes, std::int64_t count) const {
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t more = pwrite(fileno(file_.get()), static_cast<const char*>(bytes) + done,
                                     count - done, offset + done);
    check(more > 0, "write");
    done += more;
  }
}

void File::start_sync() const { sync_file_range(fileno(file_.get()), 0, 0, SYNC_FILE_RANGE_WRITE); }

// EINVAL comes from file systems that have nothing to flush.
void File::sync() const { check(fsync(fileno(file_.get())) == 0 || errno == EINVAL, "write"); }

// Some cluster file systems are mounted without locks, and must stay usable.
bool File::try_lock() const {
  return flock(fileno(file_.get()), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

bool is_utf8(const std::string& text) { return parse_json(to_string(Json(text))).text() == text; }

std::vector<TextLine> read_lines(const std::string& path, std::int64_t most_bytes) {
  constexpr std::size_t kMostLines = 2'000'000;
  const std::string text = read_text_file(path, most_bytes);
  std::vector<TextLine> lines;
  for (std::size_t start = 0, number = 1; start < text.size(); ++number) {
    require(number <= kMostLines, "'{}' has more than {} lines", path, kMostLines);
    const std::size_t end = std::min(text.find('\n', start), text.size());
    std::string line = text.substr(start, end - start);
    start = end + 1;
    line.resize(line.find_last_not_of(" \t\r") + 1);
    if (!line.empty()) lines.push_back({static_cast<int>(number), std::move(line)});
  }
  return lines;
}

std::vector<JsonLine> read_json_lines(const std::string& path) {
  // All lines together then hold no more values than one JSON text may.
  constexpr std::int64_t kMostBytes = 8'000'000;
  std::vector<JsonLine> lines;
  for (const TextLine& line : read_lines(path, kMostBytes)) {
    const std::string place = fmt::format("{}:{}", path, line.number);
    lines.push_back({place, at_place(place, [&] { return parse_json(line.text); })});
  }
  return lines;
}

}  // namespace tessera
