// A set of an enum's values, for the tables that say what a scheme stores or a kernel serves.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace pco {

// The values must be from 0 to 31.
template <typename Enum>
class EnumSet {
 public:
  constexpr EnumSet(std::initializer_list<Enum> values = {}) {
    for (const Enum value : values) bits_ |= 1u << static_cast<int>(value);
  }

  constexpr bool contains(Enum value) const { return bits_ >> static_cast<int>(value) & 1; }
  constexpr bool contains(EnumSet others) const { return (others.bits_ & ~bits_) == 0; }
  constexpr int size() const { return __builtin_popcount(bits_); }

  constexpr EnumSet with(Enum value) const { return toggled(value, !contains(value)); }
  constexpr EnumSet without(Enum value) const { return toggled(value, contains(value)); }

  // A set is its own iterator, from the lowest value up.
  constexpr EnumSet begin() const { return *this; }
  constexpr EnumSet end() const { return {}; }
  constexpr Enum operator*() const { return static_cast<Enum>(__builtin_ctz(bits_)); }
  constexpr void operator++() { bits_ &= bits_ - 1; }
  constexpr bool operator!=(EnumSet other) const { return bits_ != other.bits_; }

 private:
  constexpr EnumSet toggled(Enum value, uint32_t bit) const {
    EnumSet result = *this;
    result.bits_ ^= bit << static_cast<int>(value);
    return result;
  }

  uint32_t bits_ = 0;
};

}  // namespace pco
