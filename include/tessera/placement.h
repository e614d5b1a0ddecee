#pragma once

#include <tessera/text.h>

#include <cstdint>
#include <string>

namespace tessera {

/// How the parts of a pending reduction combine. `max` and `min` pass NaN on.
enum class Reduce : std::uint8_t { sum, avg, prod, max, min, all, any };

/// How a tensor lies along one mesh axis: one of the four types below.
struct Placement {
  enum class Kind : std::uint8_t { replicate, shard, partial, norm_partial };

  Kind kind = Kind::replicate;
  Reduce reduce = Reduce::sum;  ///< Of a `Partial`.
  int dim = 0;                  ///< Of a `Shard`.
  double order = 0;             ///< Of a `NormPartial`.

  bool is_replicate() const { return kind == Kind::replicate; }  ///< Whether it is a `Replicate`.
  bool is_shard() const { return kind == Kind::shard; }          ///< Whether it is a `Shard`.
  /// Whether it is a `Partial` or a `NormPartial`.
  bool is_pending() const { return kind >= Kind::partial; }

  bool operator==(const Placement&) const = default;
};

/// Every rank along the axis holds the same bits.
struct Replicate : Placement {
  constexpr Replicate() = default;
};

/// Each rank along the axis holds one range of dimension `dim`.
struct Shard : Placement {
  constexpr explicit Shard(int dim) : Placement{.kind = Kind::shard, .dim = dim} {}
};

/// The value is the ranks' parts combined by `reduce`, which has not happened yet.
struct Partial : Placement {
  constexpr explicit Partial(Reduce reduce = Reduce::sum)
      : Placement{.kind = Kind::partial, .reduce = reduce} {}
};

/// Each rank holds a norm of order `order` of its share, and the value is the norm of them all.
/// For order 0 the parts are counts, which add.
struct NormPartial : Placement {
  constexpr explicit NormPartial(double order = 2)
      : Placement{.kind = Kind::norm_partial, .order = order} {}
};

/// `sum`, `max` and so on.
std::string to_string(Reduce reduce);

/// `R`, `S0`, `P`, `P(max)` or `N(2)`.
std::string to_string(const Placement& placement);

}  // namespace tessera

TESSERA_PRINTS_AS_TEXT(tessera::Reduce);
TESSERA_PRINTS_AS_TEXT(tessera::Placement);
TESSERA_PRINTS_AS_TEXT(tessera::Replicate);
TESSERA_PRINTS_AS_TEXT(tessera::Shard);
TESSERA_PRINTS_AS_TEXT(tessera::Partial);
TESSERA_PRINTS_AS_TEXT(tessera::NormPartial);
