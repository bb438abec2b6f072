#pragma once

#include <chrono>
#include <thread>

namespace shardline {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr std::size_t kCacheLine = 64;

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Polls `ready` for at most `limit`; on false the caller should sleep. Most waits end sooner than a
// sleeping thread could be woken. One that goes on offers its core to whoever else can run, who
// may be the very thread that it waits for.
template <class Ready>
bool spin_until(Ready ready, Seconds limit) {
  constexpr auto kHoldCore = std::chrono::microseconds(15);
  if (ready()) return true;
  const auto start = Clock::now();
  for (;;) {
    for (int poll = 0; poll < 16; ++poll) {
      if (ready()) return true;
      relax();
    }
    const auto waited = Clock::now() - start;
    if (waited > limit) return false;
    if (waited > kHoldCore) std::this_thread::yield();
  }
}

}  // namespace shardline
