// A tensor as the kernels read it.
#pragma once

#include <cstring>

#include "core/numbers.h"

namespace pymask {

enum class Encoding : uint8_t { kUnsigned, kSigned, kFloating };

// A [samples, heads, length, items] tensor. Strides are in bytes, and zero where it is broadcast.
struct View {
  const char* data;
  int64_t sample_stride, head_stride, token_stride, item_stride;
  int32_t length, items;
  uint8_t width;
  Encoding encoding;

  PYMASK_SHARED bool holds(int64_t index) const { return 0 <= index && index < length; }
  PYMASK_SHARED const char* start(int64_t sample, int64_t head) const {
    return data + sample * sample_stride + head * head_stride;
  }
  // Floats are only compared with zero, which all bits but the sign decide.
  PYMASK_SHARED uint64_t magnitude_bits() const {
    return bits_below<uint64_t>(8 * width - (encoding == Encoding::kFloating));
  }
};

template <class T>
PYMASK_SHARED T read(const char* address) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const T*>(address);
#else
  T value;  // a CPU tensor made from a buffer may be unaligned
  std::memcpy(&value, address, sizeof(T));
  return value;
#endif
}

// Calls `body` with an unsigned integer of `width` bytes, to hoist the choice out of a loop.
PYMASK_CALLS_BACK
template <class Body>
PYMASK_SHARED auto with_width(int width, Body body) {
  if (width == 8) return body(uint64_t{});
  if (width == 1) return body(uint8_t{});
  if (width == 4) return body(uint32_t{});
  return body(uint16_t{});
}

PYMASK_SHARED int64_t value_at(const View& view, const char* address) {
  const uint64_t bits =
      with_width(view.width, [=](auto type) -> uint64_t { return read<decltype(type)>(address); });
  const int spare = 64 - 8 * view.width;
  if (view.encoding == Encoding::kSigned) return int64_t(bits << spare) >> spare;
  return int64_t(bits & view.magnitude_bits());
}

PYMASK_SHARED int64_t load(const View& view, int64_t sample, int64_t head, int64_t index,
                           int64_t item = 0) {
  return value_at(view,
                  view.start(sample, head) + index * view.token_stride + item * view.item_stride);
}

}  // namespace pymask
