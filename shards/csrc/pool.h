#pragma once

#include <cstddef>
#include <memory>

namespace shardline {

// Runs numbered tasks on the calling thread and on `threads - 1` workers.
//
// Each thread starts on a run of neighbouring tasks, so that it reads memory in order, and then
// takes what is left of the others' runs. Nobody waits for a worker that has not turned up, so a
// core lost to another process costs only its share.
class Pool {
 public:
  Pool(int threads, double spin_seconds);  // a waiting thread spins that long before it sleeps
  ~Pool();

  int threads() const;

  // Calls `body(task, scratch)` for every task below `tasks`. `scratch` is the thread's own,
  // aligned to a cache line. `body` must not throw.
  template <class Body>
  void run(std::ptrdiff_t tasks, std::size_t scratch_floats, const Body& body) {
    dispatch(tasks, scratch_floats, &body, [](const void* self, std::ptrdiff_t task, float* own) {
      (*static_cast<const Body*>(self))(task, own);
    });
  }

 private:
  using Call = void (*)(const void* body, std::ptrdiff_t task, float* scratch);
  void dispatch(std::ptrdiff_t tasks, std::size_t scratch_floats, const void* body, Call call);

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardline
