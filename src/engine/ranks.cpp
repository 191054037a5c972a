#include "engine/ranks.h"

#include <deque>

#include "cluster/wire.h"
#include "engine/chain.h"
#include "engine/devices.h"
#include "engine/fingerprint.h"
#include "plan/stage.h"
#include "state/manager.h"

namespace quern {
namespace {

using cluster::Link;

/// Each message starts with its kind and its sender. These and a `Hello`'s version keep their place
/// in every version.
enum class Message : int32_t { Failure, Hello, Load, Ready, Step, Result };

/// Its last number rises with any change to the messages.
constexpr std::string_view kWireVersion = QUERN_VERSION "/2";

cluster::Writer message(Message kind, const Link& link) {
  cluster::Writer writer;
  writer.put(kind).put(link.place().rank);
  return writer;
}

struct Received {
  int rank;
  cluster::Reader body;
};

std::optional<Received> receive(Link& link, Message expected) {
  std::optional<cluster::Bytes> bytes = link.receive();
  if (!bytes) return std::nullopt;
  cluster::Reader reader(std::move(*bytes));
  const auto kind = reader.get<Message>();
  Received received = {reader.get<int>(), std::move(reader)};
  if (kind == Message::Failure) fail("rank {}: {}", received.rank, received.body.get_text());
  require(kind == expected && received.rank >= 0 && received.rank < link.place().ranks,
          "a message from rank {} is out of turn", received.rank);
  return received;
}

Received receive_on_rank_0(Link& link, Message expected) {
  std::optional<Received> received = receive(link, expected);
  if (!received) fail("the job has ended");
  return std::move(*received);
}

/// What goes round with a step.
struct Baggage {
  std::span<const state::Copy> copies;
  bool wants_logits = false;
  ExpertTraffic traffic;              ///< of the ranks so far
  std::vector<std::string> failures;  ///< likewise, by span
};

/// One rank's layers.
class Station {
 public:
  Station(Link& link, const models::Model& model, std::span<const Part> parts,
          const Capacity& capacity, std::unique_ptr<Program> program)
      : link_(link),
        model_(model),
        in_(model.plan, own(parts).front().first.operation, capacity.tokens),
        out_(model.plan, own(parts).back().end.operation, capacity.tokens),
        program_(std::move(program)) {}

  void take(cluster::Reader& body) {
    Baggage baggage = {body.get_list<state::Copy>(), body.get<bool>(), body.get<ExpertTraffic>(),
                       body.get_texts()};
    const Step step = body.get_step();
    const std::span values = body.get_list<std::byte>();
    const std::span room = in_.arrange(step.tokens.size());
    require(values.size() == room.size(), "a step brings {} bytes instead of {}", values.size(),
            room.size());
    std::ranges::copy(values, room.begin());
    run(step, std::move(baggage));
  }

  void run(const Step& step, Baggage baggage) {
    for (const auto& [pool, from, to] : baggage.copies) program_->copy(pool, from, to);
    const int next = link_.place().rank + 1;
    if (next == link_.place().ranks) return conclude(step, baggage);
    const std::span values = out_.arrange(step.tokens.size());
    compute({.tokens = step.tokens, .spans = step.spans, .outputs = out_.outputs()}, baggage);
    link_.send(next, message(Message::Step, link_)
                         .put_list(baggage.copies)
                         .put(baggage.wants_logits)
                         .put(baggage.traffic)
                         .put_texts(baggage.failures)
                         .put_step(step)
                         .put_list(values)
                         .finish());
  }

 private:
  std::span<const Part> own(std::span<const Part> parts) const {
    return std::ranges::equal_range(parts, link_.place().rank, {}, &Part::rank);
  }

  std::span<const Token> compute(Step step, Baggage& baggage) {
    std::vector<std::string> failures(baggage.failures.size());
    step.inputs = in_.inputs();
    step.failures = failures;
    program_->submit(step);
    const std::span<const Token> sampled = program_->wait();
    baggage.traffic.add(program_->traffic());
    for (size_t span = 0; span < failures.size(); ++span) {
      if (failures[span].empty() || !baggage.failures[span].empty()) continue;
      baggage.failures[span] = fmt::format("rank {}: {}", link_.place().rank, failures[span]);
    }
    return sampled;
  }

  void conclude(Step step, Baggage& baggage) {
    logits_.resize(baggage.wants_logits ? step.output_rows.size() * model_.vocabulary() : 0);
    const Step::Output output = {model_.logits(), std::as_writable_bytes(std::span(logits_))};
    if (baggage.wants_logits) step.outputs = {&output, 1};
    const std::span<const Token> sampled = compute(step, baggage);
    link_.send(0, message(Message::Result, link_)
                      .put(baggage.traffic)
                      .put_texts(baggage.failures)
                      .put_list(sampled)
                      .put_list(output.rows)
                      .finish());
  }

  Link& link_;
  const models::Model& model_;
  Handover in_;
  Handover out_;
  std::vector<float> logits_;
  std::unique_ptr<Program> program_;
};

class Ring final : public Program {
 public:
  Ring(Link& link, Station station) : link_(link), station_(std::move(station)) {}

  void submit(const Step& step) override {
    station_.run(
        step, {copies_, !step.outputs.empty(), {}, {step.failures.begin(), step.failures.end()}});
    copies_.clear();
    flights_.push_back(
        {step.outputs.empty() ? std::span<std::byte>() : step.outputs[0].rows, step.failures});
  }

  std::span<const Token> wait() override {
    require(!flights_.empty(), "no step is in flight");
    cluster::Reader body = receive_on_rank_0(link_, Message::Result).body;
    traffic_ = body.get<ExpertTraffic>();
    const std::vector<std::string> failures = body.get_texts();
    const std::span sampled = body.get_list<Token>();
    sampled_.assign(sampled.begin(), sampled.end());
    const std::span logits = body.get_list<std::byte>();
    const Flight& flight = flights_.front();
    require(logits.size() == flight.logits.size() && failures.size() == flight.failures.size(),
            "the last rank sent the result of another step");
    std::ranges::copy(logits, flight.logits.begin());
    std::ranges::copy(failures, flight.failures.begin());
    flights_.pop_front();
    return sampled_;
  }

  void copy(Pool pool, int from, int to) override { copies_.push_back({pool, from, to}); }
  ExpertTraffic traffic() const override { return traffic_; }

 private:
  /// Where a step's results go.
  struct Flight {
    std::span<std::byte> logits;
    std::span<std::string> failures;
  };

  Link& link_;
  Station station_;
  std::vector<state::Copy> copies_;  ///< for the next step
  std::deque<Flight> flights_;
  std::vector<Token> sampled_;
  ExpertTraffic traffic_;
};

void follow(Link& link, const gguf::File& file, const LoadOptions& options) {
  const models::Model model = models::describe(file);
  const std::unique_ptr<Backend> device = open_device(options.device, options.threads);
  link.send(0, message(Message::Hello, link)
                   .put_list(kWireVersion)
                   .put(fingerprint_of(file))
                   .put(survey_site(*device, model, options, link.place().local_ranks, {}))
                   .finish());
  std::optional<Received> order = receive(link, Message::Load);
  if (!order) return;
  const auto capacity = order->body.get<Capacity>();
  const std::span parts = order->body.get_list<Part>();
  Station station(
      link, model, parts, capacity,
      compile_parts(model.plan, parts, link.place().rank, capacity, *device, options.threads, {}));
  link.send(0, message(Message::Ready, link).finish());
  while (std::optional<Received> step = receive(link, Message::Step)) station.take(step->body);
}

}  // namespace

std::vector<Site> gather_sites(Link& link, const gguf::File& file, const Site& own) {
  const uint64_t fingerprint = fingerprint_of(file);
  std::vector<Site> sites(link.place().ranks, own);
  for (size_t heard = 1; heard < sites.size(); ++heard) {
    Received hello = receive_on_rank_0(link, Message::Hello);
    const std::string_view version = hello.body.get_text();
    require(version == kWireVersion,
            "rank {} runs Quern {}, and rank 0 runs {}; install one version", hello.rank,
            quote(version), quote(kWireVersion));
    require(hello.body.get<uint64_t>() == fingerprint,
            "rank {} has another model file than rank 0; give all ranks the same one", hello.rank);
    sites[hello.rank] = hello.body.get<Site>();
  }
  return sites;
}

std::unique_ptr<Program> lead_ranks(Link& link, const models::Model& model, const Fit& fit,
                                    Backend& device, int threads, const Reporter& reporter) {
  const Capacity& capacity = fit.sizing.capacity;
  for (int rank = 1; rank < link.place().ranks; ++rank) {
    link.send(rank, message(Message::Load, link).put(capacity).put_list(fit.parts).finish());
  }
  Station station(link, model, fit.parts, capacity,
                  compile_parts(model.plan, fit.parts, 0, capacity, device, threads, reporter));
  for (int rank = 1; rank < link.place().ranks; ++rank) receive_on_rank_0(link, Message::Ready);
  return std::make_unique<Ring>(link, std::move(station));
}

void follow_rank_0(Link& link, const std::function<gguf::File()>& open,
                   const LoadOptions& options) {
  try {
    follow(link, open(), options);
  } catch (const std::exception& error) {
    link.send(0, message(Message::Failure, link).put_list(std::string_view(error.what())).finish());
    while (link.receive()) {
    }
  }
}

}  // namespace quern
