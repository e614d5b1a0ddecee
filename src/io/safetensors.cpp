#include <tessera/extend/spec.h>
#include <tessera/io/safetensors.h>

#include <algorithm>
#include <set>

#include "src/dispatch/caller.h"
#include "src/io/paths.h"
#include "src/io/safetensors_file.h"
#include "src/io/transfers.h"
#include "src/layout/hash.h"
#include "src/layout/spelling.h"

namespace tessera {
namespace {

using io::SafetensorsFile;

constexpr std::int64_t kLongestIndex = 100'000'000;
// Each stays open.
constexpr std::size_t kMostFiles = 1000;

std::string file_in(const std::string& folder) {
  const std::vector<std::string> names = io::names_in(folder);
  for (const char* usual : {"model.safetensors", "model.safetensors.index.json"}) {
    if (std::count(names.begin(), names.end(), usual) > 0) return io::join_path(folder, usual);
  }
  for (const std::string_view ending : {".safetensors.index.json", ".safetensors"}) {
    std::vector<std::string> found;
    std::copy_if(names.begin(), names.end(), std::back_inserter(found), [&](const auto& name) {
      return name.ends_with(ending) && !name.starts_with('.');
    });
    if (found.empty()) continue;
    require(found.size() == 1, "'{}' holds '{}' and '{}', and no index of them: name one file",
            folder, found[0], found[std::min<std::size_t>(found.size() - 1, 1)]);
    return io::join_path(folder, found[0]);
  }
  fail("'{}' holds no .safetensors file{}", folder,
       std::count(names.begin(), names.end(), "pytorch_model.bin") > 0
           ? "; its pytorch_model.bin is a pickle, which must be converted first"
           : "");
}

// Links are followed, since a download cache is made of them; the text alone is judged.
void check_stays_in_folder(const std::string& name) {
  const std::string enclosed = '/' + name + '/';
  require(enclosed.find("//") == std::string::npos && enclosed.find("/../") == std::string::npos &&
              name.find_first_of(std::string_view("\\\0", 2)) == std::string::npos,
          "{:.200} is not the name of a file in its folder", to_string(Json(name)));
}

// The entry that a list of parts makes, and where each lies in it.
SafetensorsFile::Entry lay_out(const SafetensorsWrite& write, std::int64_t begin,
                               std::vector<io::Region>& regions) {
  const Tensor& first = write.parts[0];
  const DType dtype = write.dtype.value_or(first.dtype());
  const Dims order = io::order_of(first.dim(), write.transposed);
  const int dim = wrap_dim(write.dim, first.dim());
  require(first.dim() > 0 || write.parts.size() == 1, "0-d tensors cannot lie side by side");
  Shape whole = io::reordered(first.shape(), order);
  if (!whole.empty()) whole[dim] = 0;
  const std::size_t first_region = regions.size();
  for (const Tensor& part : write.parts) {
    require(part.dim() == first.dim(), "its parts have shapes {} and {}", first.shape(),
            part.shape());
    Box box{Dims(whole.size()), io::reordered(part.shape(), order)};
    for (int other = 0; other < whole.rank(); ++other) {
      require(other == dim || box.shape[other] == whole[other],
              "parts of shapes {} and {} do not fit side by side along dimension {}{}",
              first.shape(), part.shape(), dim, write.transposed ? " of their transposes" : "");
    }
    if (!whole.empty()) {
      box.start[dim] = whole[dim];
      whole[dim] += box.shape[dim];
    }
    regions.push_back({write.name, part, {begin, {}, {dtype}, box}, order});
  }
  for (std::size_t i = first_region; i < regions.size(); ++i) regions[i].slice.whole = whole;
  const std::int64_t bytes = make_spec(whole, dtype, {})->numel() * size_of(dtype);
  return {{write.name, whole, dtype, {}}, begin, begin + bytes, size_of(dtype)};
}

void write_file(const std::string& path, const std::vector<SafetensorsWrite>& writes,
                const SafetensorsOptions& options) {
  std::set<std::string_view> names;
  std::vector<std::pair<std::int64_t, std::size_t>> widest_first;  // So that all are aligned.
  for (const SafetensorsWrite& write : writes) {
    require(names.insert(write.name).second, "two entries are named '{}'", write.name);
    require(!write.parts.empty() &&
                std::all_of(write.parts.begin(), write.parts.end(), std::mem_fn(&Tensor::defined)),
            "entry '{}' lacks a tensor", write.name);
    widest_first.emplace_back(-size_of(write.dtype.value_or(write.parts[0].dtype())),
                              widest_first.size());
  }
  std::sort(widest_first.begin(), widest_first.end());

  std::vector<SafetensorsFile::Entry> entries;
  std::vector<io::Region> regions;
  for (const auto& place : widest_first) {
    const SafetensorsWrite& write = writes[place.second];
    entries.push_back(at_place(fmt::format("entry '{}'", write.name), [&] {
      return lay_out(write, entries.empty() ? 0 : entries.back().end, regions);
    }));
  }
  SafetensorsFile::Metadata metadata = options.metadata;
  metadata.emplace("format", "pt");
  const std::string header = SafetensorsFile::header_for(entries, metadata);
  for (io::Region& region : regions) region.slice.offset += std::ssize(header);
  io::write_regions(path, header, std::move(regions));
}

}  // namespace

struct Safetensors::Contents {
  explicit Contents(const std::string& given)
      : path(io::is_folder(given) ? file_in(given) : given) {
    if (path.ends_with(".json")) {
      at_place(fmt::format("index '{}'", path), [&] { read_index(); });
    } else {
      const SafetensorsFile& file = open(path);
      for (const auto& named : file.entries()) file_of[named.first] = &file;
    }
    for (const auto& [name, file] : file_of) entries.push_back(file->entries().at(name).tensor);
  }

  const SafetensorsFile& open(const std::string& file_path) {
    if (const auto found = files.find(file_path); found != files.end()) return found->second;
    require(files.size() < kMostFiles, "it names more than {} files", kMostFiles);
    const SafetensorsFile& file = files.try_emplace(file_path, file_path).first->second;
    metadata.insert(file.metadata().begin(), file.metadata().end());
    fingerprint = mix(fingerprint, file.header_hash());
    return file;
  }

  void read_index() {
    const std::int64_t size = File::regular(path).size();
    require(size <= kLongestIndex, "it has {} bytes, and the limit is {}", size, kLongestIndex);
    const Json index = parse_json(read_text_file(path));
    for (const Json& member : index.at("weight_map").members()) {
      check_stays_in_folder(member.text());
      const SafetensorsFile& file = open(io::join_path(io::folder_of(path), member.text()));
      require(file.entries().contains(member.key()),
              "it puts tensor '{:.200}' in '{}', which lacks it", member.key(), member.text());
      file_of[member.key()] = &file;
    }
  }

  io::FileRead plan(const SafetensorsRead& read) const {
    const SafetensorsFile& file = *file_of.find(read.name)->second;
    io::Slice slice = file.slice_of(file.entries().find(read.name)->second);
    const std::string name = fmt::format("tensor '{}'", read.name);
    Dims order;
    at_place(fmt::format("{} of '{}' has shape {}", name, file.file().path(), slice.whole), [&] {
      order = io::order_of(slice.whole.rank(), read.transposed);
      if (const std::optional<Range>& range = read.range) {
        require(!slice.whole.empty(), "it has no dimension to cut");
        const int dim = wrap_dim(range->dim, slice.whole.rank());
        require(range->start >= 0 && range->length >= 0 &&
                    range->length <= slice.whole[dim] - range->start,
                "dimension {} has no range of {} from {}", dim, range->length, range->start);
        slice.box.start[dim] = range->start;
        slice.box.shape[dim] = range->length;
      }
      const Shape read_shape = io::reordered(slice.box.shape, order);
      require(read_shape == read.into.shape(), "{}the tensor to fill has shape {}",
              read_shape == slice.whole ? "" : fmt::format("it is read as {}, but ", read_shape),
              read.into.shape());
    });
    return {file.file(), file.size(), {name, read.into, slice, order}};
  }

  std::string path;
  std::map<std::string, SafetensorsFile> files;
  std::map<std::string, const SafetensorsFile*, std::less<>> file_of;
  std::vector<StoredTensor> entries;
  SafetensorsFile::Metadata metadata;
  std::uint64_t fingerprint = 0;
};

Safetensors::Safetensors(const std::string& path) : contents_(std::make_shared<Contents>(path)) {}

const std::vector<StoredTensor>& Safetensors::entries() const { return contents_->entries; }

const std::map<std::string, std::string>& Safetensors::metadata() const {
  return contents_->metadata;
}

const StoredTensor* Safetensors::find(std::string_view name) const {
  const auto found = contents_->file_of.find(name);
  if (found == contents_->file_of.end()) return nullptr;
  return &found->second->entries().find(name)->second.tensor;
}

const StoredTensor& Safetensors::at(std::string_view name) const {
  if (const StoredTensor* found = find(name)) return *found;
  std::vector<std::string> names;
  for (const StoredTensor& entry : entries()) names.push_back(entry.name);
  fail("'{}' has no tensor '{}'; {}", contents_->path, name, suggest(name, names));
}

void Safetensors::read(const std::vector<SafetensorsRead>& reads, CallSite site) const {
  on_behalf_of({"reading safetensors", site}, [&] {
    std::vector<io::FileRead> planned;
    for (const SafetensorsRead& read : reads) {
      at(read.name);
      planned.push_back(contents_->plan(read));
    }
    io::read_regions(planned, contents_->fingerprint);
  });
}

void Safetensors::read_named(const NamedTensors& tensors, CallSite site) const {
  std::vector<SafetensorsRead> reads;
  for (const auto& [name, tensor] : tensors) reads.push_back({name, tensor});
  read(reads, site);
}

Tensor Safetensors::load(std::string_view name, const Layout& layout, const LoadOptions& options,
                         CallSite site) const {
  return on_behalf_of({"reading safetensors", site}, [&] {
    const StoredTensor& entry = at(name);
    // Reading refuses an entry that has no dtype.
    Tensor tensor = io::allocate_for(entry.shape, entry.dtype.value_or(u8), layout, options);
    read({{entry.name, tensor}});
    return tensor;
  });
}

void write_safetensors(const std::string& path, const std::vector<SafetensorsWrite>& entries,
                       const SafetensorsOptions& options, CallSite site) {
  on_behalf_of({"writing safetensors", site}, [&] { write_file(path, entries, options); });
}

void save_safetensors(const std::string& path, const NamedTensors& tensors,
                      const SafetensorsOptions& options, CallSite site) {
  std::vector<SafetensorsWrite> entries;
  for (const auto& [name, tensor] : tensors) entries.push_back({name, {tensor}});
  write_safetensors(path, entries, options, site);
}

}  // namespace tessera
