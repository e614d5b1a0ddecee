#include "src/io/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "src/dispatch/tensor_impl.h"
#include "src/layout/json.h"
#include "src/layout/process.h"
#include "src/layout/spelling.h"

namespace tessera {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr std::uint64_t kLongestHeader = 100'000'000;
constexpr std::int64_t kLengthBytes = sizeof(std::uint64_t);
// In the order of `DType`.
constexpr std::string_view kDTypeNames[] = {"F64", "F32", "F16", "BF16", "I64",
                                            "I32", "I16", "I8",  "U8",   "BOOL"};

DType dtype_named(const std::string& name) {
  for (const DType dtype : kDTypes) {
    if (kDTypeNames[static_cast<int>(dtype)] == name) return dtype;
  }
  fail("its dtype {:.20} is not one of {}", name, fmt::join(kDTypeNames, ", "));
}

SafetensorsFile::Entry read_entry(const Json& json) {
  const Spec spec =
      make_spec(json.at("shape").integers(), dtype_named(json.at("dtype").text()), {});
  const Dims range = json.at("data_offsets").integers();
  if (range.size() != 2 || range[0] < 0 || range[1] < range[0]) {
    json.at("data_offsets").refuse("a first and a last offset, in that order");
  }
  const std::int64_t bytes = spec->numel() * size_of(spec->dtype);
  require(range[1] - range[0] == bytes, "{} takes {} bytes, but its offsets {} span {}", *spec,
          bytes, range, range[1] - range[0]);
  return {spec->shape, spec->dtype, range[0], range[1]};
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::string& path) : file_(path, "rb") {
  at_place(fmt::format("'{}' is not a valid safetensors file", path), [&] {
    read_header();
    check_tiling();
  });
}

void SafetensorsFile::read_header() {
  const std::int64_t size = file_.size();
  require(size >= kLengthBytes, "it has only {} bytes", size);
  std::uint64_t length = 0;
  file_.read_at(0, &length, kLengthBytes);
  require(length <= kLongestHeader, "it announces a header of {} bytes, and the limit is {}",
          length, kLongestHeader);
  data_start_ = kLengthBytes + static_cast<std::int64_t>(length);
  require(data_start_ <= size, "its header ends at byte {}, but it has only {}", data_start_, size);

  std::string text(length, ' ');
  file_.read_at(kLengthBytes, text.data(), std::ssize(text));
  require(text.starts_with('{'), "its header does not start with '{{'");
  const Json header = parse_json(text);
  for (const Json& member : header.members()) {
    if (member.key() != "__metadata__") {
      entries_[member.key()] = at_place(fmt::format("tensor '{:.200}'", member.key()),
                                        [&] { return read_entry(member); });
    } else if (!member.is_null()) {
      for (const Json& note : member.members()) {
        if (!note.is_text()) note.refuse("a text, as all of __metadata__");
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
  const std::int64_t present = file_.size() - data_start_;
  require(covered == present, "its tensors take {} bytes, but {} follow the header{}", covered,
          present, present < covered ? ": it may have been cut short" : "");
}

Tensor SafetensorsFile::load(std::string_view name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    std::vector<std::string> names;
    for (const auto& named : entries_) names.push_back(named.first);
    fail("'{}' has no tensor '{}'; {}", file_.path(), name, suggest(name, names));
  }
  const Entry& entry = found->second;
  Tensor tensor = allocate_tensor(make_spec(entry.shape, entry.dtype, {}), 0);
  if (this_process.dry_run) return tensor;
  auto* bytes = tensor.impl().local.data<std::uint8_t>();
  const std::int64_t count = entry.end - entry.begin;
  file_.read_at(data_start_ + entry.begin, bytes, count);
  require(entry.dtype != boolean || std::all_of(bytes, bytes + count, [](int b) { return b <= 1; }),
          "tensor '{}' of '{}' has a bool that is neither 0 nor 1", name, file_.path());
  return tensor;
}

}  // namespace tessera
