// Ranks as threads of one process. tests/mpi has them as processes.
#include "engine/ranks.h"

#include <gmock/gmock.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "cluster/wire.h"
#include "engine/budgets.h"
#include "engine/busy_chats.h"
#include "engine/failing_disk.h"
#include "support/errors.h"

namespace quern {
namespace {

class ThreadJob {
 public:
  /// A file and options for each rank after the first.
  explicit ThreadJob(const std::vector<gguf::File>& files, const LoadOptions& options = {"cpu", 1})
      : inboxes_(files.size() + 1) {
    for (int rank = 0; rank < inboxes_.size(); ++rank) ends_.emplace_back(*this, rank);
    for (int rank = 1; rank < inboxes_.size(); ++rank) {
      threads_.emplace_back([this, rank, options, file = files[rank - 1]] {
        follow_rank_0(ends_[rank], [&] { return file; }, options);
      });
    }
  }
  ThreadJob(const ThreadJob&) = delete;
  ThreadJob& operator=(const ThreadJob&) = delete;
  ~ThreadJob() {
    ends_[0].close();
    for (std::thread& thread : threads_) thread.join();
  }

  LoadOptions led(LoadOptions options) {
    options.link = ends_.data();
    return options;
  }

  /// Gets each message that a rank sends, and may change it.
  void intercept(std::function<void(int from, cluster::Bytes&)> interceptor) {
    const std::scoped_lock lock(mutex_);
    interceptor_ = std::move(interceptor);
  }

 private:
  struct End final : cluster::Link {
    End(ThreadJob& job, int rank) : job(&job), own{rank, static_cast<int>(job.inboxes_.size())} {}

    const Place& place() const override { return own; }

    void send(int rank, cluster::Bytes message) override {
      const std::scoped_lock lock(job->mutex_);
      if (job->interceptor_) job->interceptor_(own.rank, message);
      job->inboxes_[rank].push_back(std::move(message));
      job->changed_.notify_all();
    }

    std::optional<cluster::Bytes> receive() override {
      std::unique_lock lock(job->mutex_);
      std::deque<cluster::Bytes>& inbox = job->inboxes_[own.rank];
      job->changed_.wait(lock, [&] { return job->closed_ || !inbox.empty(); });
      if (job->closed_) return std::nullopt;
      cluster::Bytes message = std::move(inbox.front());
      inbox.pop_front();
      return message;
    }

    void close() override {
      const std::scoped_lock lock(job->mutex_);
      job->closed_ = true;
      job->changed_.notify_all();
    }

    ThreadJob* job;
    Place own;
  };

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::deque<cluster::Bytes>> inboxes_;
  std::function<void(int, cluster::Bytes&)> interceptor_;
  bool closed_ = false;
  std::vector<End> ends_;
  std::vector<std::thread> threads_;
};

TEST(Ranks, GiveTheBitsOfOneProcessInBusyChats) {
  for (const auto& [model, ranks] : {std::pair(TinyModel{.tied = true}, 2),
                                     {{"qwen35moe", 4, Format::Q8_0, 3}, 3},
                                     {{.architecture = "gemma4", .layers = 4, .window = 70}, 2}}) {
    SCOPED_TRACE(model.architecture);
    const gguf::File file = model.file();
    ThreadJob job(std::vector(ranks - 1, file));
    BusyChats chats(file, "cpu", [&](const LoadOptions& options) { return job.led(options); });
    EXPECT_EQ(chats.engine().fit().parts.size(), ranks);
    chats.run();
  }
}

TEST(Ranks, GoOnAfterAReadFailsOnOneOfThem) {
  FailingDisk disk(9);
  uint64_t memory = kAmple;
  // The first round finds out what the middle rank needs.
  for (const bool cramped : {false, true}) {
    ThreadJob job({disk.file, disk.file}, {.device = "cpu", .threads = 1, .memory = memory});
    BusyChats chats(disk.file, "cpu", [&](LoadOptions options) {
      options.memory = memory;
      return job.led(options);
    });
    memory = short_of(0.2, chats.engine().fit().parts.at(1));
    if (!cramped) continue;
    disk.fail_one_in(500, "blk.4.");
    chats.expect_failures("rank 1: a bad sector");
    chats.run();
  }
}

TEST(Ranks, RefuseAnotherFileOrVersion) {
  const gguf::File file = TinyModel{}.file();
  gguf::File tuned = file;
  TinyModel{.seed = 2}.add(tuned, "blk.1.ffn_up.weight", {64, 96});
  gguf::File relabelled = file;
  relabelled.metadata.set("llama.rope.freq_base", 20000.0F);
  for (const gguf::File& other : {tuned, relabelled}) {
    ThreadJob job({other});
    EXPECT_THAT([&] { Engine(file, job.led({"cpu"})); }, refuses("rank 1 has another model file"));
  }

  struct Older final : cluster::Link {
    const Place& place() const override { return own; }
    void send(int, cluster::Bytes) override {}
    std::optional<cluster::Bytes> receive() override {
      return cluster::Writer().put(1).put(1).put_list(std::string_view("0.0.9/1")).finish();
    }
    void close() override {}
    Place own = {0, 2};
  } older;
  EXPECT_THAT([&] { gather_sites(older, file, {}); }, refuses("rank 1 runs Quern \"0.0.9/1\""));
}

TEST(Ranks, TellTheirFailuresOnRank0) {
  const gguf::File file = TinyModel{}.file();
  {
    ThreadJob job({file}, {.device = "abacus"});
    EXPECT_THAT([&] { Engine(file, job.led({"cpu"})); }, refuses("rank 1: device \"abacus\""));
  }
  {
    ThreadJob job({file}, {.device = "cpu", .memory = 1000});
    EXPECT_THAT([&] { Engine(file, job.led({"cpu"})); }, refuses("on the CPU of rank 1"));
  }
  ThreadJob job({file});
  Engine engine(file, job.led({"cpu"}));
  job.intercept([](int from, cluster::Bytes& message) {
    if (from == 0) message.resize(message.size() - 9);
  });
  Sequence sequence(engine);
  sequence.start({.prompt = some_tokens(5)});
  EXPECT_THAT([&] { engine.advance(); }, refuses("rank 1: a message from another rank ends early"));
  EXPECT_THAT([&] { engine.advance(); }, refuses("load the model again"));
}

}  // namespace
}  // namespace quern
