#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace shardline {

struct DeadlinePassed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Collectives among the ranks that have mapped one zero-filled region of memory.
//
// In a round every rank fills a slot of its own, counts the round as posted, and waits until all
// have. Rounds alternate between two slots: a rank that posts round n + 1 has finished reading
// round n, so that slot is free for round n + 2. A long message takes several rounds.
class Exchange {
 public:
  static std::size_t region_bytes(int size);

  Exchange(void* region, int rank, int size, double timeout, double spin_seconds);

  void sum(float* x, std::size_t count);
  void gather(const std::byte* x, std::byte* out, std::size_t bytes);
  // Each rank has `widths[rank]` columns, in rows that lie `stride` apart.
  void gather_columns(const float* x, std::size_t stride, float* out,
                      const std::vector<std::size_t>& widths, std::size_t rows);
  void broadcast(std::byte* x, std::size_t bytes);

  double timeout;  // seconds, for each round

 private:
  struct Mailbox;
  enum class Kind : uint64_t { sum, gather, broadcast, columns };

  template <class Write, class Read>
  void rounds(Kind kind, std::size_t bytes, Write write, Read read);
  void post_and_wait(uint64_t label);
  const std::byte* slot(int rank) const;

  Mailbox* mailboxes_;
  int rank_;
  int size_;
  double spin_seconds_;
  uint32_t round_ = 0;
  bool broken_ = false;  // a round failed, so the ranks are no longer in step
};

}  // namespace shardline
