#include "collectives/axis_calls.h"

#include <tessera/error.h>

#include <array>

#include "collectives/lines.h"
#include "src/array/elementwise.h"
#include "strategies/grid.h"

namespace tessera {
namespace {

using comm::Collective;

// What goes ahead of a part.
struct Header {
  std::int64_t dtype = 0;
  std::int64_t bytes_of_all_parts = 0;
  std::int64_t rank = 0;
  std::array<std::int64_t, kMaxRank> sizes = {};
};

Array bytes_of(Header& header) {
  return Array::borrowed(reinterpret_cast<std::byte*>(&header), {sizeof(Header)}, u8, Device::cpu);
}

void swap_all(Collective& collective, const Group& group, std::span<const Array> given,
              std::span<const Array> taken) {
  for (int other = 0; other < group.size(); ++other) {
    if (other == group.index) continue;
    collective.send({&group.ranks[other], 1}, given[other]);
    collective.receive(group.ranks[other], taken[other]);
  }
  collective.start();
  kernels::copy(taken[group.index], given[group.index]);
  collective.finish();
  collective.end_round();
}

// In a dry run, each rank seems to give what it is given.
std::vector<Header> swap_headers(const comm::Line& line, std::span<const Array> parts) {
  std::int64_t bytes = 0;
  for (const Array& part : parts) bytes += part.nbytes();
  std::vector<Header> own;
  for (const Array& part : parts) {
    own.push_back({static_cast<int>(part.dtype()), bytes, part.rank()});
    std::copy(part.shape().begin(), part.shape().end(), own.back().sizes.begin());
  }
  std::vector<Header> theirs = own;
  std::vector<Array> given, taken;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    given.push_back(bytes_of(own[i]));
    taken.push_back(bytes_of(theirs[i]));
  }
  Collective collective(line.group, Device::cpu,
                        {.subject = line.subject, .fits_shared_memory = true, .is_counted = false});
  swap_all(collective, line.group, given, taken);
  return theirs;
}

}  // namespace

void barrier_along(const Mesh& mesh, int axis) {
  const comm::Line& line = comm::line_of(mesh, routing::axis_bit(axis), "meeting");
  comm::barrier_among(line.group, line.subject);
}

std::vector<Array> all_to_all_along(const Mesh& mesh, int axis, std::span<const Array> parts) {
  const comm::Line& line = comm::line_of(mesh, routing::axis_bit(axis), "swapping parts");
  const std::vector<Header> headers = swap_headers(line, parts);
  std::vector<Array> taken;
  bool is_small = true;
  for (const Header& header : headers) {
    require(header.dtype == headers[0].dtype, "rank {} gives {}, but rank {} gives {}",
            line.group.ranks[0], DType(headers[0].dtype), line.group.ranks[taken.size()],
            DType(header.dtype));
    is_small &= header.bytes_of_all_parts <= Collective::shared_round_bytes();
    taken.emplace_back(Shape(header.sizes.begin(), header.sizes.begin() + header.rank),
                       parts[0].dtype(), mesh.device());
  }
  const comm::Counting counting(line.group);
  Collective collective(line.group, mesh.device(),
                        {.subject = line.subject, .fits_shared_memory = is_small});
  swap_all(collective, line.group, parts, taken);
  return taken;
}

}  // namespace tessera
