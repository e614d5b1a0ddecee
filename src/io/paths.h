#pragma once

#include <cstdint>
#include <string>
#include <vector>

// Folders and the names in them. Errors name the path and the system's reason.
namespace tessera::io {

// These follow links.
bool is_folder(const std::string& path);
bool is_file(const std::string& path);
bool exists(const std::string& path);
// This does not.
bool is_link(const std::string& path);

// `.` for a bare name.
std::string folder_of(const std::string& path);
std::string absolute_path(const std::string& path);
std::string join_path(const std::string& folder, const std::string& name);

// Sorted.
std::vector<std::string> names_in(const std::string& folder);

// With the folders above it, unless it is there.
void make_folder(const std::string& path);
// Returns when the names in it are on the disk.
void sync_folder(const std::string& path);
void rename_path(const std::string& from, const std::string& to);

// Unlike any other process's, and independent of every seed.
std::uint64_t unique_number();

}  // namespace tessera::io
