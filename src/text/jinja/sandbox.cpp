#include "text/jinja/sandbox.h"

#include <utility>

#include "base/error.h"
#include "base/report.h"
#include "text/jinja/value.h"

namespace quern::jinja {
namespace {

thread_local Sandbox* current = nullptr;
thread_local int depth = 0;

}  // namespace

Sandbox::Sandbox(Limits limits) : limits_(limits), outer_(std::exchange(current, this)) {}

Sandbox::~Sandbox() {
  for (const auto& watched : watched_) {
    if (const auto collection = watched.lock()) {
      collection->clear();
      collection->owner = {};
    }
  }
  watched_.clear();
  current = outer_;
}

void Sandbox::spend(int64_t steps) {
  if (current == nullptr) return;
  current->used_.steps += steps;
  require(current->used_.steps <= current->limits_.steps, "the limit of {} steps is exceeded",
          current->limits_.steps);
}

void Sandbox::hold(size_t bytes) {
  if (current == nullptr) return;
  if (std::cmp_greater(bytes, current->limits_.memory - current->used_.memory)) {
    fail("the limit of {} of memory is exceeded", format_bytes(current->limits_.memory));
  }
  spend_bytes(bytes);
  current->used_.memory += static_cast<int64_t>(bytes);
}

void Sandbox::release(size_t bytes) noexcept {
  if (current != nullptr) current->used_.memory -= static_cast<int64_t>(bytes);
}

void Sandbox::watch(const std::shared_ptr<Collection>& collection) {
  if (current != nullptr && !std::exchange(collection->watched, true)) {
    current->watched_.emplace_back(collection);
  }
}

Nested::Nested() {
  Sandbox::spend();
  require(depth < kMaxDepth, "the limit of {} levels of recursion is exceeded", kMaxDepth);
  ++depth;
}

Nested::~Nested() { --depth; }

}  // namespace quern::jinja
