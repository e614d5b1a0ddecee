#include "src/autograd/buckets.h"

#include "collectives/remark.h"
#include "src/autograd/buffer.h"
#include "src/dispatch/leaf.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/views.h"
#include "src/layout/hash.h"
#include "strategies/topology.h"

namespace tessera {
namespace {

// Each takes about ten times a collective's latency, and the CPU's is still in cache.
constexpr std::int64_t kCpuBucketBytes = 1 << 20;
constexpr std::int64_t kGpuBucketBytes = 16 << 20;
// One travels while the next is started.
constexpr std::size_t kMostInFlight = 2;

// Of an even share, which is the same on every rank.
std::int64_t local_bytes(const TensorSpec& spec) {
  std::int64_t bytes = spec.numel() * size_of(spec.held);
  for (const Split& split : spec.layout.splits()) {
    for (const int axis : split.axes) bytes /= spec.layout.mesh().size(axis);
  }
  return bytes;
}

// The CPUs of one host do the copying themselves, so they have nothing to overlap, and a bucket
// that waited would only leave the cache.
bool gains_by_overlap(const Mesh& mesh) {
  const std::vector<int>& ranks = mesh.ranks();
  return mesh.device() != Device::cpu || std::any_of(ranks.begin(), ranks.end(), [&](int rank) {
           return host_of(rank) != host_of(ranks[0]);
         });
}

const Leaf* parameter_at(const Edge& edge) {
  return edge.node->is_leaf ? static_cast<const Leaf*>(edge.node.get()) : nullptr;
}

// Ranks that pair the gradients of different parameters then disagree, even if both were made
// alike.
Tensor signed_by(const Leaf& parameter, const Tensor& gradient) {
  if (parameter.number == 0) return gradient;
  Tensor alias = bare_alias(up_to_date(gradient));
  alias.impl().lineage = mix(alias.impl().lineage, parameter.number);
  alias.impl().edge = gradient.impl().edge;
  return alias;
}

std::string name_of(const Leaf* parameter) {
  if (parameter == nullptr) return "an intermediate result";
  if (!parameter->name.empty()) return fmt::format("'{}'", parameter->name);
  return parameter->number == 0 ? "a plain parameter"
                                : fmt::format("parameter {}", parameter->number);
}

}  // namespace

void Buckets::add(const Edge& to, int tag, Tensor gradient) {
  const Spec& target = to.node->outputs[to.output];
  const Spec& given = spec_of(gradient);
  if (target->layout.pending() ? given->layout == target->layout.resolved()
                               : given == target || given->layout == target->layout) {
    return receiver_(to, tag, owned(std::move(gradient)));
  }
  Line& line = lines_[given->layout.mesh().hash()];
  line.open.bytes += local_bytes(*given);
  const std::int64_t usual = given->device == Device::cpu ? kCpuBucketBytes : kGpuBucketBytes;
  if (const Leaf* parameter = parameter_at(to)) gradient = signed_by(*parameter, gradient);
  line.open.addresses.emplace_back(to, tag);
  line.open.gradients.push_back(std::move(gradient));
  if (line.open.bytes >= (bytes_ > 0 ? bytes_ : usual)) start(line);
}

void Buckets::finish() {
  for (auto& [mesh, line] : lines_) {
    if (!line.open.gradients.empty()) start(line);
    while (!line.in_flight.empty()) land(line);
  }
}

void Buckets::start(Line& line) {
  if (line.in_flight.size() == kMostInFlight) land(line);
  Bucket bucket = std::exchange(line.open, {});
  std::vector<Layout> layouts;
  std::string names;
  for (const auto& [to, tag] : bucket.addresses) {
    layouts.push_back(to.node->outputs[to.output]->layout.resolved());
    names += (names.empty() ? "for the gradients of " : ", ") + name_of(parameter_at(to));
  }
  Tensors results;
  {
    const Remark remark(std::move(names));
    if (gains_by_overlap(bucket.gradients[0].mesh())) {
      bucket.finish = start_relayouts(bucket.gradients, layouts, false);
      line.in_flight.push_back(std::move(bucket));
      ++in_flight_;
      return;
    }
    results = relayout_all(bucket.gradients, layouts, false);
  }
  hand_over(std::move(bucket), std::move(results));
}

void Buckets::land(Line& line) {
  Bucket bucket = std::move(line.in_flight.front());
  line.in_flight.pop_front();
  --in_flight_;
  Tensors results = std::exchange(bucket.finish, nullptr)();
  hand_over(std::move(bucket), std::move(results));
}

void Buckets::hand_over(Bucket bucket, Tensors results) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    Tensor result = inheriting(std::move(results[i]), std::exchange(bucket.gradients[i], {}));
    receiver_(bucket.addresses[i].first, bucket.addresses[i].second, std::move(result));
  }
}

}  // namespace tessera
