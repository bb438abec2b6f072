#include "exchange.h"

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstring>
#include <numeric>
#include <sstream>

#include "spin.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace shardline {
namespace {

constexpr std::size_t kSlotBytes = 256 << 10;

// Sleeps for a while at most, and not at all if `word` no longer holds `seen`.
void sleep_on([[maybe_unused]] std::atomic<uint32_t>& word, [[maybe_unused]] uint32_t seen) {
#ifdef __linux__
  const timespec longest{0, 20'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &longest, nullptr, 0);
#else
  std::this_thread::sleep_for(std::chrono::microseconds(100));
#endif
}

void wake_all([[maybe_unused]] std::atomic<uint32_t>& word) {
#ifdef __linux__
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
#endif
}

// A rank with nothing to say passes null.
auto copy_of(const void* message) {
  return [message](std::byte* slot, std::size_t offset, std::size_t length) {
    if (message) std::memcpy(slot, static_cast<const std::byte*>(message) + offset, length);
  };
}

}  // namespace

struct Exchange::Mailbox {
  alignas(kCacheLine) std::atomic<uint32_t> posted;  // rounds so far; it wraps around
  std::atomic<uint32_t> sleepers;
  uint64_t labels[2];  // the kind and length of the message in each slot
  alignas(kCacheLine) std::byte slots[2][kSlotBytes];

  bool has_posted(uint32_t round) const { return posted != round - 1; }
};

std::size_t Exchange::region_bytes(int size) { return size * sizeof(Mailbox); }

Exchange::Exchange(void* region, int rank, int size, double seconds, double spin_seconds)
    : timeout(seconds),
      mailboxes_(static_cast<Mailbox*>(region)),
      rank_(rank),
      size_(size),
      spin_seconds_(spin_seconds) {
  if (rank < 0 || rank >= size) throw std::invalid_argument("the rank is not in the group");
}

const std::byte* Exchange::slot(int rank) const { return mailboxes_[rank].slots[round_ % 2]; }

void Exchange::post_and_wait(uint64_t label) {
  Mailbox& own = mailboxes_[rank_];
  own.labels[round_ % 2] = label;
  own.posted = round_;
  if (own.sleepers > 0) wake_all(own.posted);

  const auto start = Clock::now();
  for (int rank = 0; rank < size_; ++rank) {
    Mailbox& peer = mailboxes_[rank];
    spin_until([&] { return peer.has_posted(round_); }, Seconds(spin_seconds_));
    while (!peer.has_posted(round_)) {
      if (Seconds(Clock::now() - start).count() > timeout) {
        std::ostringstream message;
        message << "rank " << rank;
        for (int later = rank + 1; later < size_; ++later) {
          if (!mailboxes_[later].has_posted(round_)) message << " and rank " << later;
        }
        message << " did not reach a collective within " << timeout << " s";
        throw DeadlinePassed(message.str());
      }
      ++peer.sleepers;
      sleep_on(peer.posted, round_ - 1);
      --peer.sleepers;
    }
    if (peer.labels[round_ % 2] != label) {
      throw std::runtime_error("rank " + std::to_string(rank) +
                               " is in a collective of another kind or size");
    }
  }
}

// For each piece of a message, calls `write(slot, offset, length)`, and then, once every slot holds
// that piece, `read(offset, length)`.
template <class Write, class Read>
void Exchange::rounds(Kind kind, std::size_t bytes, Write write, Read read) {
  if (broken_) throw std::runtime_error("an earlier collective of this group failed");
  broken_ = true;
  for (std::size_t offset = 0; offset < bytes; offset += kSlotBytes) {
    const std::size_t length = std::min(kSlotBytes, bytes - offset);
    ++round_;
    write(mailboxes_[rank_].slots[round_ % 2], offset, length);
    post_and_wait(bytes << 2 | static_cast<uint64_t>(kind));
    read(offset, length);
  }
  broken_ = false;
}

void Exchange::sum(float* x, std::size_t count) {
  const auto add_in_rank_order = [&](std::size_t offset, std::size_t length) {
    float* total = x + offset / sizeof(float);
    const auto* so_far = reinterpret_cast<const float*>(slot(0));
    for (int rank = 1; rank < size_; ++rank) {
      const auto* term = reinterpret_cast<const float*>(slot(rank));
      for (std::size_t i = 0; i < length / sizeof(float); ++i) total[i] = so_far[i] + term[i];
      so_far = total;
    }
  };
  rounds(Kind::sum, count * sizeof(float), copy_of(x), add_in_rank_order);
}

void Exchange::gather(const std::byte* x, std::byte* out, std::size_t bytes) {
  rounds(Kind::gather, bytes, copy_of(x), [&](std::size_t offset, std::size_t length) {
    for (int rank = 0; rank < size_; ++rank) {
      std::memcpy(out + rank * bytes + offset, slot(rank), length);
    }
  });
}

// In a message, every rank's rows lie as far apart as the widest rank's.
void Exchange::gather_columns(const float* x, std::size_t stride, float* out,
                              const std::vector<std::size_t>& widths, std::size_t rows) {
  const std::size_t pitch = *std::max_element(widths.begin(), widths.end()) * sizeof(float);
  const std::size_t total = std::accumulate(widths.begin(), widths.end(), std::size_t{0});
  // Calls `copy(row, column, place in the slot, bytes)` for what a piece holds of a rank's rows.
  const auto each_run = [&](int rank, std::size_t offset, std::size_t length, auto copy) {
    for (std::size_t row = offset / pitch; row * pitch < offset + length; ++row) {
      const std::size_t from = std::max(offset, row * pitch);
      const std::size_t to = std::min(offset + length, row * pitch + widths[rank] * sizeof(float));
      if (from < to) copy(row, (from - row * pitch) / sizeof(float), from - offset, to - from);
    }
  };
  const auto write = [&](std::byte* own, std::size_t offset, std::size_t length) {
    each_run(rank_, offset, length, [&](auto row, auto column, auto place, auto bytes) {
      std::memcpy(own + place, x + row * stride + column, bytes);
    });
  };
  const auto read = [&](std::size_t offset, std::size_t length) {
    float* columns = out;
    for (int rank = 0; rank < size_; columns += widths[rank++]) {
      each_run(rank, offset, length, [&](auto row, auto column, auto place, auto bytes) {
        std::memcpy(columns + row * total + column, slot(rank) + place, bytes);
      });
    }
  };
  rounds(Kind::columns, rows * pitch, write, read);
}

void Exchange::broadcast(std::byte* x, std::size_t bytes) {
  rounds(Kind::broadcast, bytes, copy_of(rank_ == 0 ? x : nullptr),
         [&](std::size_t offset, std::size_t length) {
           if (rank_ != 0) std::memcpy(x + offset, slot(0), length);
         });
}

}  // namespace shardline
