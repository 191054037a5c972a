#include "backends/cpu/memory.h"

#include <sys/mman.h>

#include "base/error.h"
#include "base/report.h"

namespace quern::cpu {

Memory::Memory(size_t bytes, [[maybe_unused]] Pages pages) {
  if (bytes == 0) return;
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(mapping != MAP_FAILED,
          "cannot reserve {} of memory; use a smaller model or a shorter context (-c)",
          format_bytes(bytes));
  mapping_ = {mapping, {bytes}};
#ifdef MADV_HUGEPAGE
  madvise(mapping, bytes, pages == Pages::Huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
}

void Memory::Unmap::operator()(void* mapping) const { munmap(mapping, bytes); }

}  // namespace quern::cpu
