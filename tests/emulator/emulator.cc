#include "tests/emulator/emulator.h"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <vector>

namespace emulator {
namespace {

namespace context = boost::context;

constexpr size_t kStackBytes = size_t{128} << 10;

enum class State : uint8_t { kReady, kAtBarrier, kAtShuffle, kDone };

struct Thread {
  context::fiber own;        // Valid while it is suspended.
  context::fiber scheduler;  // Valid while it runs.
  State state = State::kDone;
  uint64_t offered = 0;
  uint64_t received = 0;
  int lane_mask = 0;
};

// Fibers are costly to make, so each lives on and runs one kernel after another.
std::vector<Thread>& Threads() {
  static auto* const threads = new std::vector<Thread>(1024);
  return *threads;
}

const std::function<void()>* running_kernel = nullptr;
std::vector<uint8_t> shared_memory;

void Suspend(State state) {
  Thread& self = Threads()[position.thread.x];
  self.state = state;
  self.scheduler = std::move(self.scheduler).resume();
}

void Resume(unsigned index) {
  Thread& thread = Threads()[index];
  if (!thread.own) {
    const auto serve = [&thread](context::fiber&& scheduler) -> context::fiber {
      thread.scheduler = std::move(scheduler);
      for (;;) {
        (*running_kernel)();
        Suspend(State::kDone);
      }
    };
    thread.own = context::fiber(std::allocator_arg, context::fixedsize_stack(kStackBytes), serve);
  }
  position.thread.x = index;
  thread.own = std::move(thread.own).resume();
}

bool AllIn(std::span<Thread> threads, State state) {
  return std::ranges::all_of(threads, [&](const Thread& thread) { return thread.state == state; });
}

// Runs a wave until it needs the rest of the block.
void RunWave(std::span<Thread> wave, unsigned first, bool backwards) {
  for (;;) {
    for (unsigned i = 0; i < wave.size(); ++i)
      Resume(first + (backwards ? wave.size() - 1 - i : i));
    if (!AllIn(wave, State::kAtShuffle)) return;
    for (size_t lane = 0; lane < wave.size(); ++lane) {
      const size_t partner = lane ^ wave[lane].lane_mask;
      wave[lane].received = wave[partner < wave.size() ? partner : lane].offered;
    }
  }
}

void RunBlock(std::span<Thread> block, bool backwards) {
  const unsigned waves = block.size() / wave_size;
  do {
    for (unsigned i = 0; i < waves; ++i) {
      const unsigned first = (backwards ? waves - 1 - i : i) * wave_size;
      RunWave(block.subspan(first, wave_size), first, backwards);
    }
  } while (AllIn(block, State::kAtBarrier));
  if (AllIn(block, State::kDone)) return;
  std::fputs("emulator: threads diverged at a barrier or shuffle\n", stderr);
  std::abort();
}

}  // namespace

void RunGrid(unsigned blocks, unsigned threads, size_t shared_bytes,
             const std::function<void()>& kernel) {
  static bool backwards = false;
  running_kernel = &kernel;
  shared_memory = std::vector<uint8_t>(shared_bytes);
  position.blocks.x = blocks;
  for (position.block.x = 0; position.block.x < blocks; ++position.block.x) {
    std::ranges::fill(shared_memory, 0xFF);
    backwards = !backwards;
    RunBlock(std::span(Threads()).first(threads), backwards);
  }
}

void Barrier() { Suspend(State::kAtBarrier); }

uint64_t ShuffleXor(uint64_t value, int lane_mask) {
  Thread& self = Threads()[position.thread.x];
  self.offered = value;
  self.lane_mask = lane_mask;
  Suspend(State::kAtShuffle);
  return self.received;
}

uint8_t* DynamicSharedMemory() { return shared_memory.data(); }

}  // namespace emulator
