#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <span>

#include "backends/cpu/memory.h"
#include "base/numbers.h"

namespace quern::cpu {

/// Poisoned memory of an exact size, with a page on each side that faults. It touches the one after
/// it, or with `flush_start` the one before.
template <typename T>
class Guarded {
 public:
  explicit Guarded(size_t count, bool flush_start = false) {
    const size_t page = sysconf(_SC_PAGESIZE);
    const size_t bytes = count * sizeof(T);
    const size_t inner = round_up(bytes, page);
    memory_ = Memory(inner + 2 * page, Memory::Pages::Small);
    std::fill_n(memory_.data() + page, inner, std::byte{0xFF});
    mprotect(memory_.data(), page, PROT_NONE);
    mprotect(memory_.data() + page + inner, page, PROT_NONE);
    span_ = {reinterpret_cast<T*>(memory_.data() + page + (flush_start ? 0 : inner - bytes)),
             count};
  }

  std::span<T> span() const { return span_; }
  T* data() const { return span_.data(); }

 private:
  Memory memory_;
  std::span<T> span_;
};

}  // namespace quern::cpu
