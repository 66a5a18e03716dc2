// Runs GPU kernels on the CPU, one block at a time, with a fiber for each thread. It checks their
// logic, indexing and barriers; it says nothing of a real chip's instructions or speed.
#pragma once

#include <cstdint>
#include <functional>

namespace emulator {

struct Index {
  unsigned x = 0;
};

// The running fiber's place in its launch.
struct Position {
  Index thread;
  Index block;
  Index blocks;
};

inline Position position;
inline int wave_size = 32;

// Threads run in the opposite order in every other block, so a missing barrier shows whichever way
// the data flows. Aborts if some threads wait at a barrier or shuffle that others never reach.
void RunGrid(unsigned blocks, unsigned threads, size_t shared_bytes,
             const std::function<void()>& kernel);

void Barrier();
uint64_t ShuffleXor(uint64_t value, int lane_mask);

// Exactly the launch's size, and filled with junk before each block.
uint8_t* DynamicSharedMemory();

}  // namespace emulator
