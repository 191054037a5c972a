#include <gmock/gmock.h>

#include <fstream>

#include "engine/bench.h"
#include "engine/budgets.h"
#include "engine/busy_chats.h"
#include "engine/failing_disk.h"
#include "engine/outcome.h"
#include "engine/scoring.h"
#include "gguf/writer.h"
#include "support/errors.h"
#include "support/temp_dir.h"

namespace quern {
namespace {

class ExpertsInTheFile : public testing::Test {
 protected:
  ExpertsInTheFile() { gguf::write(path_, disk_.file); }

  LoadOptions cramped(const LoadOptions& options) const {
    return short_of(0.4, disk_.file, options);
  }

  FailingDisk disk_;
  TempDir folder_;
  std::filesystem::path path_ = folder_.path() / "model.gguf";
};

TEST_F(ExpertsInTheFile, GiveTheSameBitsInBusyChats) {
  BusyChats chats(gguf::open(path_), "cpu", [&](const auto& options) { return cramped(options); });
  chats.run();
  const ExpertTraffic traffic = chats.engine().traffic();
  EXPECT_GT(traffic.hits, 0);
  EXPECT_LT(traffic.hits, traffic.uses);
}

TEST_F(ExpertsInTheFile, GiveTheSameBitsThoughSomeReadsFail) {
  BusyChats chats(disk_.file, "cpu", [&](const auto& options) { return cramped(options); });
  disk_.fail_one_in(1000);
  chats.expect_failures("a bad sector");
  chats.run();
}

TEST_F(ExpertsInTheFile, FailAJobWhileTheFileIsShortAndServeTheNext) {
  const LoadOptions options = {.device = "cpu", .context = 64, .cache_tokens = 64};
  const auto answer = [](Service& service) {
    const News news = outcome(service.submit({{.prompt = some_tokens(5), .max_tokens = 8}}));
    return std::pair(tokens_of(news), news.error);
  };
  Service whole(disk_.file, options);
  Service service(gguf::open(path_), cramped(options));
  const std::string bytes = read_file(path_, 1 << 30);
  std::filesystem::resize_file(path_, 100);
  EXPECT_THAT(answer(service).second, testing::HasSubstr("model.gguf\" ends early"));
  EXPECT_FALSE(service.failure());
  std::ofstream(path_, std::ios::binary) << bytes;
  EXPECT_EQ(answer(service), answer(whole));
}

TEST_F(ExpertsInTheFile, FailAMeasurementIfTheyCannotBeRead) {
  Engine engine(disk_.file, cramped({.device = "cpu", .context = 64, .all_logits = true}));
  disk_.fail_one_in(1);
  EXPECT_THAT([&] { run_bench(engine, {.generated = 4}, 1, {}); }, refuses("a bad sector"));
  disk_.fail_one_in(1);
  EXPECT_THAT([&] { LogitReader(engine, some_tokens(5), 0).next(); }, refuses("a bad sector"));
}

}  // namespace
}  // namespace quern
