#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "backends/cpu/cpu.h"
#include "models/model.h"
#include "support/stateful_plan.h"
#include "support/tiny_model.h"

namespace {
std::atomic<int> allocations = 0;
}

[[gnu::noinline]] void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace quern {
namespace {

TEST(CpuSubmit, AllocatesNothingEvenTheFirstTime) {
  for (const auto& [model, expert_bytes] :
       {std::pair(TinyModel{.architecture = "qwen2"}, std::optional<int64_t>()),
        {{"qwen3moe", 8, Format::Q8_0}, std::nullopt},
        {{"qwen3moe", 8, Format::Q8_0}, 100'000}}) {
    const auto backend = cpu::make_backend("", 3);
    const auto program = backend->compile(
        models::describe(model.file(), {}).plan,
        {.tokens = 150, .outputs = 2, .spans = 2, .pages = 4, .expert_bytes = expert_bytes}, {});
    const std::vector<Token> tokens(150, 9);
    const std::vector<int32_t> pages = {2, 0, 3, 1};
    const std::vector<Span> spans = {{149, 0, std::span(pages).first(3)},
                                     {1, 0, std::span(pages).last(1)}};
    const std::vector<int> rows = {148, 149};
    const std::vector<Sampling> sampling(
        2,
        {.settings = {.temperature = 1, .top_p = 0.9F, .repeat_penalty = 1.1F}, .recent = tokens});

    ASSERT_GT(allocations.exchange(0), 0);
    program->submit({tokens, spans, rows, sampling});
    EXPECT_EQ(program->wait().size(), 2);
    EXPECT_EQ(allocations, 0);
  }
}

TEST(CpuSubmit, AllocatesNothingForAnyKindOfState) {
  const auto backend = cpu::make_backend("", 3);
  const auto program = backend->compile(
      stateful_plan(), {.tokens = 300, .pages = 5, .window_pages = 5, .slots = 2}, {});
  const std::vector<Token> tokens(300, 9);
  const std::vector<int32_t> pages = {2, 0, 3, 1, 4};
  allocations = 0;
  for (const Span span : {Span{300, 0, pages, 0, false, pages}, {1, 300, pages, 1, true, pages}}) {
    program->submit({std::span(tokens).first(span.tokens), {&span, 1}});
    program->wait();
    program->copy(Pool::Slots, 0, 1);
  }
  EXPECT_EQ(allocations, 0);
}

}  // namespace
}  // namespace quern
