#include "src/io/safetensors_file.h"

#include <tessera/extend/spec.h>

#include <algorithm>

#include "src/layout/hash.h"
#include "src/layout/json.h"

namespace tessera::io {
namespace {

constexpr std::uint64_t kLongestHeader = 100'000'000;
constexpr std::int64_t kLengthBytes = sizeof(std::uint64_t);
constexpr std::string_view kMetadata = "__metadata__";

struct ElementType {
  std::string_view name;
  int bits;
  std::optional<DType> dtype = {};
};

// The first that loads as a dtype is the one that it is written as.
constexpr ElementType kElementTypes[] = {{"F64", 64, f64},   {"F32", 32, f32},
                                         {"F16", 16, f16},   {"BF16", 16, bf16},
                                         {"I64", 64, i64},   {"I32", 32, i32},
                                         {"I16", 16, i16},   {"I8", 8, i8},
                                         {"U8", 8, u8},      {"BOOL", 8, boolean},
                                         {"U16", 16, i32},   {"U32", 32, i64},
                                         {"U64", 64},        {"C64", 64},
                                         {"F8_E4M3", 8},     {"F8_E5M2", 8},
                                         {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8},
                                         {"F8_E8M0", 8},     {"F6_E2M3", 6},
                                         {"F6_E3M2", 6},     {"F4", 4}};

const ElementType& type_named(const std::string& name) {
  for (const ElementType& type : kElementTypes) {
    if (type.name == name) return type;
  }
  fail("its dtype '{:.20}' is unknown", name);
}

std::string name_of(DType dtype) {
  return std::string(std::find_if(std::begin(kElementTypes), std::end(kElementTypes),
                                  [&](const ElementType& type) { return type.dtype == dtype; })
                         ->name);
}

SafetensorsFile::Entry read_entry(const Json& json) {
  const std::string& stored_as = json.at("dtype").text();
  const ElementType& type = type_named(stored_as);
  const Shape shape = make_spec(json.at("shape").integers(), u8, {})->shape;
  const Dims range = json.at("data_offsets").integers();
  if (range.size() != 2 || range[0] < 0 || range[1] < range[0]) {
    json.at("data_offsets").refuse("a first and a last offset, in that order");
  }
  const std::int64_t bytes = (shape.numel() * type.bits + 7) / 8;
  require(range[1] - range[0] == bytes, "{}{} takes {} bytes, but its offsets {} span {}",
          stored_as, shape, bytes, range, range[1] - range[0]);
  return {{json.key(), shape, type.dtype, stored_as}, range[0], range[1], type.bits / 8};
}

// What is often found under the name of a model's weights.
void refuse_other_formats(std::string_view start) {
  require(!start.starts_with("version "),
          "it is a Git LFS pointer: fetch the weights with `git lfs pull`");
  require(!start.starts_with("PK\x03\x04"),
          "it is a zip archive, as `torch.save` writes: convert it to safetensors");
  require(!start.starts_with("<!") && !start.starts_with("<html"),
          "it is a web page, as a failed download leaves");
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::string& path)
    : file_(File::regular(path)), size_(file_.size()) {
  at_place(fmt::format("'{}' is not a valid safetensors file", path), [&] {
    read_header();
    check_tiling();
  });
}

void SafetensorsFile::read_header() {
  require(size_ >= kLengthBytes, "it has only {} bytes", size_);
  std::uint64_t length = 0;
  file_.read_at(0, &length, kLengthBytes);
  if (length > kLongestHeader) {
    refuse_other_formats({reinterpret_cast<const char*>(&length), kLengthBytes});
    fail("it announces a header of {} bytes, and the limit is {}", length, kLongestHeader);
  }
  data_start_ = kLengthBytes + static_cast<std::int64_t>(length);
  require(data_start_ <= size_, "its header ends at byte {}, but it has only {}", data_start_,
          size_);

  std::string text(length, ' ');
  file_.read_at(kLengthBytes, text.data(), std::ssize(text));
  require(text.starts_with('{'), "its header does not start with '{{'");
  header_hash_ = hash_bytes(text);
  const Json header = parse_json(text);
  for (const Json& member : header.members()) {
    if (member.key() != kMetadata) {
      entries_[member.key()] = at_place(fmt::format("tensor '{:.200}'", member.key()),
                                        [&] { return read_entry(member); });
    } else if (!member.is_null()) {
      for (const Json& note : member.members()) {
        if (!note.is_text()) note.refuse("a text, as all of __metadata__");
        metadata_[note.key()] = note.text();
      }
    }
  }
}

void SafetensorsFile::check_tiling() const {
  std::vector<const Entries::value_type*> in_order;
  for (const auto& named : entries_) in_order.push_back(&named);
  std::sort(in_order.begin(), in_order.end(), [](const auto* a, const auto* b) {
    return std::pair(a->second.begin, a->second.end) < std::pair(b->second.begin, b->second.end);
  });
  std::int64_t covered = 0;
  for (const auto* named : in_order) {
    const auto& [name, entry] = *named;
    require(entry.begin == covered, "tensor '{:.200}' starts at offset {}, which {} {}", name,
            entry.begin, entry.begin < covered ? "overlaps data up to" : "leaves a gap from",
            covered);
    covered = entry.end;
  }
  const std::int64_t present = size_ - data_start_;
  require(covered == present, "its tensors take {} bytes, but {} follow the header{}", covered,
          present, present < covered ? ": it may have been cut short" : "");
}

Slice SafetensorsFile::slice_of(const Entry& entry) const {
  const StoredTensor& tensor = entry.tensor;
  require(tensor.dtype.has_value(), "tensor '{}' of '{}' is {}, for which Tessera has no dtype",
          tensor.name, file_.path(), tensor.stored_as);
  return {data_start_ + entry.begin,
          tensor.shape,
          {*tensor.dtype, entry.element_bytes},
          {Dims(tensor.shape.size()), tensor.shape}};
}

std::string SafetensorsFile::header_for(const std::vector<Entry>& entries,
                                        const Metadata& metadata) {
  Json notes = Json::object();
  for (const auto& [key, value] : metadata) {
    require(is_utf8(key) && is_utf8(value), "the metadata '{}' is not UTF-8", key);
    notes.add(key, value);
  }
  Json header = Json::object({{kMetadata, notes}});
  for (const Entry& entry : entries) {
    const StoredTensor& tensor = entry.tensor;
    require(tensor.name != kMetadata && is_utf8(tensor.name), "'{}' cannot be a tensor's name",
            tensor.name);
    header.add(tensor.name, Json::object({{"dtype", name_of(*tensor.dtype)},
                                          {"shape", tensor.shape},
                                          {"data_offsets", Dims{entry.begin, entry.end}}}));
  }
  std::string text = to_string(header);
  text.append(-text.size() % kLengthBytes, ' ');
  const std::uint64_t length = text.size();
  require(length <= kLongestHeader, "the header would take {} bytes, and the limit is {}", length,
          kLongestHeader);
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace tessera::io
