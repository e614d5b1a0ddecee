#pragma once

#include "src/io/file.h"

namespace tessera::io {

// Throws unless `path` is a regular file, or a free name in a folder that exists.
void check_replaceable(const std::string& path);

// A file that is to replace `path`. It has a hidden name of its own until it is published, and is
// removed if it never is.
class Draft {
 public:
  Draft(std::string path, std::string_view first_bytes);
  ~Draft();
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  // For others who write to it. They sync what they wrote.
  const std::string& hidden_path() const { return file_.path(); }
  // Returns when the file is on the disk under its final name.
  void publish() const;

 private:
  std::string path_;
  File file_;
};

}  // namespace tessera::io
