#include "engine/service.h"

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "base/stopwatch.h"

namespace quern {

/// The mailbox between a job's caller and the engine's thread.
struct Ticket::Shared {
  bool over() {
    const std::scoped_lock lock(mutex);
    return news.finish.has_value();
  }

  /// Adds to the news, unless the job is over.
  void post(News more) {
    const std::scoped_lock lock(mutex);
    if (news.finish) return;
    const bool told = !news.predictions.empty();
    std::ranges::move(more.predictions, std::back_inserter(news.predictions));
    more.predictions = std::move(news.predictions);
    more.cached_tokens = std::max(more.cached_tokens, news.cached_tokens);
    news = std::move(more);
    arrived.notify_all();
    if (on_news && !told) on_news();
  }

  std::mutex mutex;
  std::condition_variable arrived;
  News news;
  std::function<void()> on_news;
};

Ticket& Ticket::operator=(Ticket&& other) noexcept {
  if (this != &other) {
    cancel();
    shared_ = std::move(other.shared_);
  }
  return *this;
}

News Ticket::take(std::chrono::milliseconds patience) {
  std::unique_lock lock(shared_->mutex);
  News& news = shared_->news;
  const auto any = [&] { return !news.predictions.empty() || news.finish; };
  if (patience.count() > 0) shared_->arrived.wait_for(lock, patience, any);
  return {std::exchange(news.predictions, {}), news.cached_tokens, news.finish, news.error};
}

void Ticket::cancel() {
  if (!shared_) return;
  std::function<void()> on_news;  // what it holds may own the ticket, so it dies outside the lock
  const std::scoped_lock lock(shared_->mutex);
  on_news.swap(shared_->on_news);
  if (!shared_->news.finish) shared_->news.finish = Finish::Cancelled;
  shared_->arrived.notify_all();
}

/// The engine's thread, and what it shares with callers.
class Service::Loop {
 public:
  struct Entry {
    Job job;
    std::shared_ptr<Ticket::Shared> mailbox;
  };

  explicit Loop(Engine& engine) : engine_(engine), thread_([this] { run(); }) {}
  ~Loop() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  void submit(Entry entry) {
    const std::scoped_lock lock(mutex_);
    if (failure_) {
      entry.mailbox->post({.finish = Finish::Failed, .error = *failure_});
      return;
    }
    queue_.push_back(std::move(entry));
    wake_.notify_one();
  }

  ServiceStatistics statistics() const {
    const std::scoped_lock lock(mutex_);
    ServiceStatistics now = published_;
    now.waiting += static_cast<int>(queue_.size());
    now.cache_tokens = engine_.sizing().cache_tokens();
    now.cache_in_use = std::min(now.cache_in_use, now.cache_tokens);
    return now;
  }

  std::optional<std::string> failure() const {
    const std::scoped_lock lock(mutex_);
    return failure_;
  }

 private:
  struct Running {
    Sequence sequence;
    Entry entry;
    bool counted = false;
  };

  void run() {
    News last = {.finish = Finish::Cancelled};
    try {
      while (take_jobs()) step();
    } catch (const std::exception& error) {
      last = {.finish = Finish::Failed, .error = error.what()};
    }
    std::deque<Entry> queued;
    {
      const std::scoped_lock lock(mutex_);
      if (last.finish == Finish::Failed) failure_ = last.error;
      queued.swap(queue_);
    }
    for (const auto& [id, job] : running_) job.entry.mailbox->post(last);
    for (const Entry& entry : queued) entry.mailbox->post(last);
    running_.clear();
  }

  /// Sleeps until there is work, and starts what there are sequences for. False when it is to stop.
  bool take_jobs() {
    std::erase_if(running_, [](const auto& each) { return each.second.entry.mailbox->over(); });
    std::deque<Entry> taken;
    {
      std::unique_lock lock(mutex_);
      publish();
      wake_.wait(lock, [&] { return stopping_ || !queue_.empty() || !running_.empty(); });
      if (stopping_) return false;
      std::erase_if(queue_, [](const Entry& entry) { return entry.mailbox->over(); });
      while (!queue_.empty() && running_.size() + taken.size() < engine_.sizing().capacity.spans) {
        taken.push_back(std::move(queue_.front()));
        queue_.pop_front();
        ++published_.running;
      }
    }
    for (Entry& entry : taken) start(std::move(entry));
    return true;
  }

  void start(Entry entry) {
    try {
      Sequence sequence(engine_);
      sequence.start(std::move(entry.job.request));
      const SequenceId id = sequence.id();
      running_.emplace(id, Running{std::move(sequence), std::move(entry)});
    } catch (const Error& error) {
      entry.mailbox->post({.finish = Finish::Failed, .error = error.what()});
    }
  }

  void step() {
    const Stopwatch watch;
    const std::span<const Event> events = engine_.advance();
    std::vector<News> news;
    news.reserve(events.size());
    for (const Event& event : events) news.push_back(news_of(event));
    totals_.busy_seconds += watch.seconds();
    {
      // First, so that whoever sees a job end finds it in the statistics.
      const std::scoped_lock lock(mutex_);
      publish();
    }
    for (size_t i = 0; i < events.size(); ++i) {
      running_.at(events[i].sequence).entry.mailbox->post(std::move(news[i]));
    }
  }

  News news_of(const Event& event) {
    Running& running = running_.at(event.sequence);
    const Transcript& text = running.sequence.transcript();
    News news = {{}, text.reused.value_or(0), event.finish, event.error};
    if (!std::exchange(running.counted, true)) {
      totals_.prompt_tokens += text.prompt();
      totals_.cached_tokens += news.cached_tokens;
    }
    const bool sampled = event.token != kNoToken;
    totals_.sampled_tokens += sampled;
    if (!sampled && event.logits.empty()) return news;

    const bool in_prompt = event.position + 1 < text.prompt();
    Prediction& prediction = news.predictions.emplace_back(
        Prediction{event.position,
                   in_prompt ? text.request.prompt[event.position + 1] : event.token, sampled});
    const Job& job = running.entry.job;
    if (job.top_logprobs && !event.logits.empty()) {
      prediction.logprobs = logprobs_of(event.logits, prediction.token, *job.top_logprobs);
    }
    if (job.keep_logits) prediction.logits.assign(event.logits.begin(), event.logits.end());
    return news;
  }

  /// With the mutex held.
  void publish() {
    const Roster::Load load = engine_.load();
    published_ = totals_;
    published_.running = load.admitted;
    published_.waiting = load.waiting;
    published_.cache_in_use = int64_t{load.pages_in_use} * kPageTokens;
    published_.snapshots = load.snapshots;
    published_.preemptions = load.preemptions;
    published_.experts = engine_.traffic();
  }

  // The thread's own.
  Engine& engine_;
  std::map<SequenceId, Running> running_;
  ServiceStatistics totals_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Entry> queue_;
  ServiceStatistics published_;
  std::optional<std::string> failure_;
  bool stopping_ = false;

  std::thread thread_;  // last, since it starts at once
};

namespace {

LoadOptions with_shared_cache(LoadOptions options) {
  options.cache_tokens = options.cache_tokens.value_or(0);
  return options;
}

}  // namespace

Service::Service(const gguf::File& file, LoadOptions options, const Reporter& reporter)
    : engine_(file, with_shared_cache(std::move(options)), reporter),
      loop_(std::make_unique<Loop>(engine_)) {}

Service::~Service() = default;

Ticket Service::submit(Job job) {
  validate(job.request, engine_.model().vocabulary(), engine_.context());
  const int top = job.top_logprobs.value_or(0);
  require(top >= 0 && top <= kMaxTopLogprobs,
          "the {} likeliest tokens are asked for; that must be from 0 to {}", top, kMaxTopLogprobs);
  const auto mailbox = std::make_shared<Ticket::Shared>();
  mailbox->on_news.swap(job.on_news);
  loop_->submit({std::move(job), mailbox});
  return Ticket(mailbox);
}

ServiceStatistics Service::statistics() const { return loop_->statistics(); }

std::optional<std::string> Service::failure() const { return loop_->failure(); }

}  // namespace quern
