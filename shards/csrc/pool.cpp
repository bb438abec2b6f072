#include "pool.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "spin.h"

namespace shardline {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr std::ptrdiff_t kMostClaimed = 8;  // tasks, at a time

// A place to wait for a condition on atomics. Ringing costs nothing while nobody sleeps.
class Bell {
 public:
  template <class Ready>
  void wait(Ready ready, Seconds spin) {
    if (spin_until(ready, spin)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    woken_.wait(lock, ready);
    --sleepers_;
  }

  void ring() {
    if (sleepers_ == 0) return;
    // Once the lock has been free, a sleeper is past its last look at the condition.
    mutex_.lock();
    mutex_.unlock();
    woken_.notify_all();
  }

 private:
  alignas(kCacheLine) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable woken_;
};

struct alignas(kCacheLine) Line {
  float values[kCacheLine / sizeof(float)];
};

// One thread's run of tasks, and its scratch memory.
struct alignas(kCacheLine) Share {
  std::atomic<std::ptrdiff_t> next{0};
  std::ptrdiff_t end = 0;
  std::vector<Line> scratch;
};

}  // namespace

struct Pool::State {
  State(int threads, double spin_seconds) : spin(spin_seconds), shares(threads) {}

  ~State() {
    stopping = true;
    opened.ring();
    for (auto& worker : workers) worker.join();
  }

  float* scratch(std::size_t thread) {
    return reinterpret_cast<float*>(shares[thread].scratch.data());
  }

  void drain(std::size_t thread) {
    float* own = scratch(thread);
    for (std::size_t offset = 0; offset < shares.size(); ++offset) {
      Share& share = shares[(thread + offset) % shares.size()];
      // An atomic addition waits for the last task's stores, so one claims several tasks.
      for (std::ptrdiff_t left; (left = share.end - share.next.load(kRelaxed)) > 0;) {
        const auto count = std::min((left + 2) / 3, kMostClaimed);
        const auto first = share.next.fetch_add(count, kRelaxed);
        for (auto task = first; task < std::min(first + count, share.end); ++task) {
          call(body, task, own);
        }
      }
    }
  }

  void work(std::size_t thread) {
    for (uint64_t done = 0;;) {
      uint64_t job = 0;
      opened.wait([&] { return ((job = epoch) % 2 == 1 && job != done) || stopping; }, spin);
      if (stopping) return;
      ++inside;
      if (epoch == job) drain(thread);  // or it closed before this worker was counted
      if (--inside == 0) emptied.ring();
      done = job;
    }
  }

  // The job may be read only by a worker that is counted in `inside` while `epoch` is odd.
  alignas(kCacheLine) std::atomic<uint64_t> epoch{0};
  std::atomic<int> inside{0};
  std::atomic<bool> stopping{false};
  const void* body = nullptr;
  Call call = nullptr;

  const Seconds spin;
  Bell opened, emptied;
  std::vector<Share> shares;
  std::vector<std::thread> workers;
  alignas(kCacheLine) std::mutex one_caller;
};

Pool::Pool(int threads, double spin_seconds) {
  if (threads < 1) throw std::invalid_argument("a pool needs at least one thread");
  state_ = std::make_unique<State>(threads, spin_seconds);
  for (int thread = 1; thread < threads; ++thread) {
    state_->workers.emplace_back(&State::work, state_.get(), thread);
  }
}

Pool::~Pool() = default;

int Pool::threads() const { return state_->shares.size(); }

void Pool::dispatch(std::ptrdiff_t tasks, std::size_t scratch_floats, const void* body, Call call) {
  State& state = *state_;
  std::lock_guard lock(state.one_caller);
  const std::size_t lines = scratch_floats * sizeof(float) / kCacheLine + 1;
  if (state.shares[0].scratch.size() < lines) {
    // Share 0 grows last, so that a failed allocation is tried again.
    for (auto share = state.shares.rbegin(); share != state.shares.rend(); ++share) {
      share->scratch.resize(lines);
    }
  }
  if (tasks <= 1 || state.workers.empty()) {
    for (std::ptrdiff_t task = 0; task < tasks; ++task) call(body, task, state.scratch(0));
    return;
  }

  const std::ptrdiff_t threads = state.shares.size();
  for (std::ptrdiff_t thread = 0; thread < threads; ++thread) {
    state.shares[thread].next.store((tasks * thread + threads - 1) / threads, kRelaxed);
    state.shares[thread].end = (tasks * (thread + 1) + threads - 1) / threads;
  }
  state.body = body;
  state.call = call;
  ++state.epoch;
  state.opened.ring();
  state.drain(0);
  ++state.epoch;
  state.emptied.wait([&] { return state.inside == 0; }, state.spin);
}

}  // namespace shardline
