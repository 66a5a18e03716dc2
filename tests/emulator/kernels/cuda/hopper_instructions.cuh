// Models of the Hopper instructions, written from the PTX manual, in place of the header of this
// name. A copy lands only when some thread waits for it, and a multiply reads shared memory only
// when it is awaited, so a stage that is read too early or released too early gives wrong sums.
#pragma once

#include <map>
#include <vector>

#include "kernels/gpu/vendor.h"

#define BS_HAS_HOPPER_INSTRUCTIONS 1

namespace blockscale::cuda {

inline void Require(bool condition) {
  if (!condition) std::abort();
}

struct alignas(64) TensorMap {
  const uint8_t* data;
  int64_t lines;
  int64_t line_bytes;
  int64_t pitch;
  int box_lines;
};

inline bool MakeTensorMap(const uint8_t* data, int64_t lines, int64_t line_bytes, int64_t pitch,
                          int box_lines, TensorMap& map) {
  Require(reinterpret_cast<uintptr_t>(data) % 16 == 0 && pitch % 16 == 0 && box_lines <= 256);
  map = {data, lines, line_bytes, pitch, box_lines};
  return true;
}

// The low bits are the host address's, so that alignment carries over.
inline uint32_t SharedAddress(const void* pointer) {
  const auto base = reinterpret_cast<uintptr_t>(emulator::DynamicSharedMemory());
  return reinterpret_cast<uintptr_t>(pointer) - base + base % 1024;
}

// The 128-byte swizzle: a line's 16-byte pieces are permuted by its place among eight.
inline uint8_t& SwizzledByte(uint32_t address) {
  uint8_t* const memory = emulator::DynamicSharedMemory();
  return memory[(address ^ ((address >> 3) & 0x70)) - SharedAddress(memory)];
}

struct alignas(8) Barrier {
  int32_t bytes;
  uint8_t arrivals;
  uint8_t pending;
  uint8_t parity;
};

inline std::map<const Barrier*, std::vector<std::function<void()>>> copies_in_flight;

inline void Count(Barrier& barrier, int arrivals, int bytes) {
  Require(barrier.pending >= arrivals);
  barrier.pending -= arrivals;
  barrier.bytes += bytes;
  if (barrier.pending == 0 && barrier.bytes == 0)
    barrier = {0, barrier.arrivals, barrier.arrivals, static_cast<uint8_t>(barrier.parity ^ 1)};
}

inline void Initialize(Barrier& barrier, uint8_t arrivals) { barrier = {0, arrivals, arrivals, 0}; }
inline void OrderBeforeCopies() {}
inline void Arrive(Barrier& barrier) { Count(barrier, 1, 0); }
inline void ArriveExpecting(Barrier& barrier, int bytes) { Count(barrier, 1, bytes); }

inline void Wait(Barrier& barrier, uint32_t parity) {
  emulator::WaitUntil([&] {
    if (barrier.parity == parity) {
      for (const auto& land : std::exchange(copies_in_flight[&barrier], {})) land();
    }
    return barrier.parity != parity;
  });
}

inline void AcquireTensorMap(const TensorMap& /*map*/) {}

inline void CopyBox(void* to, const TensorMap& map, int line, int byte, Barrier& barrier) {
  Require(SharedAddress(to) % 1024 == 0);
  memset(to, 0x7F, size_t{128} * map.box_lines);
  copies_in_flight[&barrier].emplace_back([=, &barrier] {
    for (int i = 0; i < map.box_lines * 128; ++i) {
      const bool inside = line + i / 128 < map.lines && byte + i % 128 < map.line_bytes;
      SwizzledByte(SharedAddress(to) + i) =
          inside ? map.data[(line + i / 128) * map.pitch + byte + i % 128] : 0;
    }
    Count(barrier, 0, -map.box_lines * 128);
  });
}

inline void CopyBytes(void* to, const void* from, int bytes, Barrier& barrier) {
  Require((SharedAddress(to) | reinterpret_cast<uintptr_t>(from) | bytes) % 16 == 0);
  memset(to, 0xFF, bytes);
  copies_in_flight[&barrier].emplace_back([=, &barrier] {
    memcpy(to, from, bytes);
    Count(barrier, 0, -bytes);
  });
}

template <int kRegisters>
void ShrinkRegisters() {}
template <int kRegisters>
void GrowRegisters() {}

struct StartedMultiply {
  uint64_t a;
  uint64_t b;
  bool adds;
};

inline std::map<unsigned, std::vector<StartedMultiply>> multiplies_by_thread;

// The 32 elements of one line that a matrix descriptor points at.
inline std::array<float, 32> LineOf(uint64_t descriptor, int line) {
  static const auto kValues = [] {
    std::array<float, 256> values{};
    for (uint32_t code = 0; code < 256; ++code) values[code] = Decode(SpecOf(Element::kE4M3), code);
    return values;
  }();
  Require(descriptor >> 62 == 1);
  const uint32_t start =
      (descriptor & 0x3FFF) * 16 + line / 8 * ((descriptor >> 32 & 0x3FFF) * 16) + line % 8 * 128;
  const uint8_t* const halves[] = {&SwizzledByte(start), &SwizzledByte(start + 16)};
  std::array<float, 32> elements{};
  for (int k = 0; k < 32; ++k) elements[k] = kValues[halves[k / 16][k % 16]];
  return elements;
}

template <int kCount>
void BeginMultiplies(float (& /*sums*/)[kCount]) {}

template <int kCount>
void StartMultiply(float (& /*sums*/)[kCount], uint64_t a, uint64_t b, int adds) {
  multiplies_by_thread[threadIdx.x].push_back({a, b, adds != 0});
}

template <int kCount>
void AwaitMultiplies(float (&sums)[kCount]) {
  emulator::WaitUntil([] { return true; });  // Lets the producer run.
  const int thread = static_cast<int>(threadIdx.x) % 128;
  const int row = thread / 32 * 16 + thread % 32 / 4;
  for (const StartedMultiply& multiply : std::exchange(multiplies_by_thread[threadIdx.x], {})) {
    const std::array<float, 32> rows[] = {LineOf(multiply.a, row), LineOf(multiply.a, row + 8)};
    for (int i = 0; i < kCount; ++i) {
      const std::array<float, 32> column = LineOf(multiply.b, i / 4 * 8 + thread % 4 * 2 + i % 2);
      float sum = multiply.adds ? sums[i] : 0;
      for (int k = 0; k < 32; ++k) sum += rows[i % 4 / 2][k] * column[k];
      sums[i] = sum;
    }
  }
}

}  // namespace blockscale::cuda
