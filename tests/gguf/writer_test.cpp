#include "gguf/writer.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "base/output_file.h"
#include "support/errors.h"
#include "support/temp_dir.h"

namespace quern::gguf {
namespace {

namespace fs = std::filesystem;

std::vector<float> ramp(size_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), -3.0F);
  return values;
}

template <typename T>
void add_scalar_and_arrays(Metadata& metadata, T value) {
  const std::string name = std::to_string(Value(value).index());
  metadata.set(name, value);
  metadata.set(name + ".array", std::vector<T>{value, T{}, value});
  metadata.set(name + ".empty", std::vector<T>{});
}

TEST(Writer, KeepsEveryKindOfValueAndShape) {
  const TempDir folder;
  File file;
  const auto add = [&](const auto&... values) {
    (add_scalar_and_arrays(file.metadata, values), ...);
  };
  add(uint8_t{200}, int8_t{-3}, uint16_t{60000}, int16_t{-300}, 4'000'000'000U, -7, 0.25F, true,
      std::string("a\0b", 3), UINT64_MAX, INT64_MIN, 1e300);
  file.metadata.set("general.alignment", 24U);
  for (const Shape shape : {Shape{3}, Shape{5, 3}, Shape{1, 1, 7}, Shape{2049, 2050}}) {
    const std::string name = std::to_string(shape.columns);
    file.tensors[name] = float_tensor(name, shape, ramp(shape.weights()));
  }
  write(folder / "m.gguf", file, {.threads = 2});
  const File back = open(folder / "m.gguf");
  EXPECT_TRUE(back.metadata.entries() == file.metadata.entries());
  ASSERT_EQ(back.tensors.size(), file.tensors.size());
  for (const auto& [name, tensor] : back.tensors) {
    EXPECT_EQ(tensor.shape, file.tensors.at(name).shape);
    EXPECT_TRUE(tensor.floats() == ramp(tensor.shape.weights())) << name;
  }
}

TEST(Writer, LeavesTheOldFileAndNothingElseWhenItFails) {
  const TempDir folder;
  const fs::path path = folder.write("m.gguf", "old");
  const File fine{.tensors = {{"t", float_tensor("t", {3}, ramp(3))}}};
  const File damaged{.tensors = {{"t", float_tensor("t", {1}, std::vector{NAN})}}};
  const File vast{.tensors = {{"t", Tensor{.shape = {1 << 24, 1 << 24}}}}};
  const WriteOptions cancelled{.reporter = {.progress = [](auto...) { fail("cancelled"); }}};
  const WriteOptions blocks{.format = [](const Tensor&) { return Format::Q8_0; }};
  EXPECT_THAT([&] { write(path, damaged); }, refuses("tensor \"t\": a weight is nan"));
  EXPECT_THAT([&] { write(path, vast); }, refuses("not enough space"));
  EXPECT_THAT([&] { write(path, fine, cancelled); }, refuses("cancelled"));
  EXPECT_THAT([&] { write(path, fine, blocks); }, refuses("not whole q8_0 blocks"));
  EXPECT_EQ(read_file(path, 100), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST(OutputFile, AppearsOnlyWhenCommittedAndReplacesWhatAKilledWriterLeft) {
  const TempDir folder;
  const fs::path path = folder / "out";
  folder.write(OutputFile::temporary_path(path).filename().native(), "left over");
  OutputFile out(path);
  out.write(std::as_bytes(std::span("new", 3)));
  EXPECT_THAT([&] { OutputFile{path}; }, refuses("another process is writing"));
  EXPECT_FALSE(fs::exists(path));
  out.commit();
  EXPECT_EQ(read_file(path, 100), "new");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST(OutputFile, WritesThroughALinkAndOnlyToRegularFiles) {
  const TempDir folder;
  fs::create_symlink(folder.write("target", "old"), folder / "link");
  OutputFile(folder / "link").commit();
  EXPECT_TRUE(fs::is_symlink(folder / "link"));
  EXPECT_EQ(fs::file_size(folder / "target"), 0);
  EXPECT_THAT([&] { OutputFile{folder.path()}; }, refuses("not a regular file"));
  EXPECT_THAT([&] { OutputFile{folder / "new/"}; }, refuses("not a file's name"));
  EXPECT_THAT([&] { OutputFile{folder / "new/out"}; }, refuses("its folder does not exist"));
}

}  // namespace
}  // namespace quern::gguf
