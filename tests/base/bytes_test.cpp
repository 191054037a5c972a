#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "base/half.h"
#include "base/report.h"
#include "base/source.h"
#include "support/errors.h"
#include "support/temp_dir.h"

namespace quern {
namespace {

TEST(Half, EveryValueIsAsIeeeDefinesAndTiesGoToEven) {
  for (uint16_t bits = 0; bits < 0x7C00; ++bits) {
    const int exponent = bits >> 10;
    const float value =
        std::ldexp((bits & 1023) + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
    ASSERT_EQ(from_f16(bits), value);
    ASSERT_EQ(to_f16(-value), bits | 0x8000);
    const float middle = bits == 0x7BFF ? 65520 : (value + from_f16(bits + 1)) / 2;
    ASSERT_EQ(to_f16(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(to_f16(middle), bits + bits % 2);
    ASSERT_EQ(to_f16(std::nextafter(middle, INFINITY)), bits + 1);
  }
  EXPECT_EQ(from_f16(to_f16(-INFINITY)), -INFINITY);
  EXPECT_TRUE(std::isnan(from_f16(to_f16(NAN))));
}

TEST(Half, BrainFloatsKeepTheirRange) {
  EXPECT_EQ(from_bf16(to_bf16(0x1p100F)), 0x1p100F);
  EXPECT_EQ(from_bf16(to_bf16(257)), 256);
  EXPECT_EQ(from_bf16(to_bf16(259)), 260);
  EXPECT_TRUE(std::isnan(from_bf16(to_bf16(std::bit_cast<float>(0x7F800001U)))));
}

TEST(Source, AFileThatShrinksIsAnError) {
  const TempDir folder;
  const auto source = open_source(folder.write("file", "abcdef"));
  std::array<std::byte, 3> bytes;
  source->read(3, bytes);
  EXPECT_EQ(bytes[2], std::byte{'f'});
  std::filesystem::resize_file(folder / "file", 4);
  EXPECT_THAT([&] { source->read(3, bytes); }, refuses("ends early, at byte 4"));
}

TEST(Source, NamesWhatItCannotRead) {
  const TempDir folder;
  EXPECT_THAT([&] { open_source(folder / "absent"); }, refuses("absent\": No such file"));
  EXPECT_THAT([&] { open_source(folder.path()); }, refuses("not a regular file"));
  EXPECT_EQ(read_file(folder.write("file", "abcdef"), 6), "abcdef");
  EXPECT_THAT([&] { read_file(folder / "file", 5); }, refuses("limit of 5 B"));
}

TEST(Quote, KeepsAMessageOnOneShortLine) {
  EXPECT_EQ(quote("a\nb\x1b[2J"), R"("a\nb\x1b[2J")");
  EXPECT_EQ(quote(std::string(1000, 'x')), '"' + std::string(200, 'x') + "\"...");
  EXPECT_EQ(format_bytes(3ULL << 29), "1.5 GiB");
}

}  // namespace
}  // namespace quern
