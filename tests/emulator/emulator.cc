#include "tests/emulator/emulator.h"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <tuple>
#include <vector>

namespace emulator {
namespace {

namespace context = boost::context;

constexpr size_t kStackBytes = size_t{128} << 10;

enum class State : uint8_t { kReady, kAtBarrier, kAtExchange, kAtMeeting, kWaiting, kDone };

struct Thread {
  context::fiber own;        // Valid while it is suspended.
  context::fiber scheduler;  // Valid while it runs.
  State state = State::kDone;
  LaneWords offered{};
  const std::function<bool()>* ready = nullptr;
};

// Fibers are costly to make, so each lives on and runs one kernel after another.
std::vector<Thread>& Threads() {
  static auto* const threads = new std::vector<Thread>(1024);
  return *threads;
}

const std::function<void()>* running_kernel = nullptr;
std::vector<uint8_t> shared_memory;
LaneWords exchanged[64];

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

void MakeReady(std::span<Thread> threads) {
  for (Thread& thread : threads) thread.state = State::kReady;
}

// Runs a wave until it needs the rest of the block. Returns whether any thread ran.
bool RunWave(std::span<Thread> wave, unsigned first, bool backwards) {
  for (bool ran = false;;) {
    for (unsigned i = 0; i < wave.size(); ++i) {
      const unsigned lane = backwards ? wave.size() - 1 - i : i;
      const Thread& thread = wave[lane];
      if (thread.state != State::kReady && !(thread.state == State::kWaiting && (*thread.ready)()))
        continue;
      Resume(first + lane);
      ran = true;
    }
    if (AllIn(wave, State::kAtExchange)) {
      std::ranges::transform(wave, exchanged, &Thread::offered);
    } else if (!AllIn(wave, State::kAtMeeting)) {
      return ran;
    }
    MakeReady(wave);
  }
}

void RunBlock(std::span<Thread> block, bool backwards) {
  const unsigned waves = block.size() / wave_size;
  MakeReady(block);
  while (!AllIn(block, State::kDone)) {
    bool ran = false;
    for (unsigned i = 0; i < waves; ++i) {
      const unsigned first = (backwards ? waves - 1 - i : i) * wave_size;
      ran = RunWave(block.subspan(first, wave_size), first, backwards) || ran;
    }
    if (AllIn(block, State::kAtBarrier)) MakeReady(block);
    Require(ran, "threads wait at a barrier or shuffle that others never reach");
  }
}

}  // namespace

void Imitate(const std::string& chip) {
  const bool amd = chip.starts_with("gfx");
  const int number = std::stoi(chip.substr(3));
  wave_size = amd ? 64 : 32;
  major = amd ? 9 : number / 10;  // HIP calls both chips 9.x, as CUDA does Hopper.
  gfx = amd ? number : 0;
}

std::string ImitatedChip() {
  return gfx != 0 ? "gfx" + std::to_string(gfx) : "sm_" + std::to_string(10 * major);
}

void Require(bool kept, const char* rule) {
  if (kept) return;
  std::ignore = std::fprintf(stderr, "emulator: %s\n", rule);
  std::abort();
}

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

void WaitUntil(const std::function<bool()>& ready) {
  Threads()[position.thread.x].ready = &ready;
  Suspend(State::kWaiting);
}

void MeetInWave() { Suspend(State::kAtMeeting); }

const LaneWords* ExchangeInWave(const LaneWords& offered) {
  Threads()[position.thread.x].offered = offered;
  Suspend(State::kAtExchange);
  return exchanged;
}

uint8_t* DynamicSharedMemory() { return shared_memory.data(); }

}  // namespace emulator
