#include "cluster/mpi_link.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <span>
#include <thread>

#include "base/error.h"
#include "base/stopwatch.h"
#include "cluster/open_mpi.h"

namespace quern::cluster {
namespace {

using namespace std::chrono_literals;

/// Messages go in pieces, so that a long one on a slow network is not taken for silence.
constexpr size_t kPieceBytes = 1 << 20;
constexpr auto kTick = 50ms;
constexpr int kTicksEachSecond = 1s / kTick;

struct Header {
  enum class Kind : int32_t { Piece, LastPiece, Heartbeat, Farewell };
  Kind kind;
  int32_t rank;
  uint32_t bytes;
};

/// Open MPI moves data only while it is called. So whoever waits for a message calls it, and a
/// thread of the link's own does so while the process computes.
class MpiLink final : public Link {
 public:
  MpiLink(const Place& place, Alarms alarms)
      : place_(place),
        alarms_(std::move(alarms)),
        peers_(place.ranks),
        receiving_(mpi_.receive(piece_.data(), piece_.size())),
        keeper_([this] { keep(); }) {}

  ~MpiLink() override { stop_keeper(); }

  const Place& place() const override { return place_; }

  void send(int rank, Bytes message) override {
    std::unique_lock lock(mutex_);
    check();
    for (std::span rest(message); !rest.empty();) {
      const std::span piece = rest.first(std::min(rest.size(), kPieceBytes));
      rest = rest.subspan(piece.size());
      post(rank, rest.empty() ? Header::Kind::LastPiece : Header::Kind::Piece, piece);
    }
    // A receiver that is waiting takes it sooner than the keeper could wake.
    for (const Stopwatch watch; !outbox_.empty() && watch.seconds() < 200e-6;) pump();
    if (!outbox_.empty()) work_.notify_one();
  }

  std::optional<Bytes> receive() override {
    std::unique_lock lock(mutex_);
    pump_until(lock, [&] { return !inbox_.empty() || peers_[0].has_left; });
    if (peers_[0].has_left) return std::nullopt;
    Bytes message = std::move(inbox_.front());
    inbox_.pop_front();
    return message;
  }

  // A farewell is the last that a rank sends, so nothing is under way once all have arrived.
  void close() override {
    std::unique_lock lock(mutex_);
    for (int rank = 0; rank < place_.ranks; ++rank) post(rank, Header::Kind::Farewell);
    leaving_ = true;
    pump_until(lock, [&] { return outbox_.empty() && std::ranges::all_of(peers_, &Peer::has_left); });
    lock.unlock();
    stop_keeper();
    mpi_.finish(receiving_);
  }

 private:
  struct Peer {
    Bytes arriving;
    int silent_ticks = 0;
    bool has_left = false;
  };
  struct Sending {
    Bytes bytes;
    OpenMpi::Request request;
  };

  void check() const {
    require(!loss_, "{}", loss_.value_or(""));
    require(!alarms_.told_to_end(), "mpirun is ending the job: a rank has died, or it was stopped");
  }

  void post(int rank, Header::Kind kind, std::span<const std::byte> piece = {}) {
    const Header header = {kind, place_.rank, static_cast<uint32_t>(piece.size())};
    Bytes bytes(sizeof header + piece.size());
    std::memcpy(bytes.data(), &header, sizeof header);
    std::ranges::copy(piece, bytes.begin() + sizeof header);
    Sending& sending = outbox_.emplace_back(Sending{std::move(bytes)});
    sending.request = mpi_.send(sending.bytes.data(), sending.bytes.size(), rank);
  }

  void pump() {
    for (Sending& sending : outbox_) mpi_.is_done(sending.request);
    std::erase_if(outbox_, [](const Sending& sending) { return sending.request == nullptr; });
    while (mpi_.is_done(receiving_)) {
      take_piece();
      receiving_ = mpi_.receive(piece_.data(), piece_.size());
    }
  }

  void take_piece() {
    Header header{};
    std::memcpy(&header, piece_.data(), sizeof header);
    if (header.rank < 0 || header.rank >= place_.ranks || header.bytes > kPieceBytes) {
      loss_ = "another rank does not speak this version of Quern";
      return;
    }
    Peer& peer = peers_[header.rank];
    peer.silent_ticks = 0;
    peer.has_left |= header.kind == Header::Kind::Farewell;
    const auto body = piece_.begin() + sizeof header;
    peer.arriving.insert(peer.arriving.end(), body, body + header.bytes);
    if (header.kind == Header::Kind::LastPiece) inbox_.push_back(std::exchange(peer.arriving, {}));
  }

  bool is_moving() const {
    return !outbox_.empty() ||
           std::ranges::any_of(peers_, [](const Peer& peer) { return !peer.arriving.empty(); });
  }

  /// Naps are a small share of the wait so far, so an idle job takes next to no processor time.
  void pump_until(std::unique_lock<std::mutex>& lock, const auto& ready) {
    for (const Stopwatch watch; pump(), !ready();) {
      check();
      const double nap = std::min(watch.seconds() / 100, is_moving() ? 100e-6 : 5e-3);
      lock.unlock();
      if (nap < 20e-6) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::duration<double>(nap));
      }
      lock.lock();
    }
  }

  void keep() {
    std::unique_lock lock(mutex_);
    auto next_tick = std::chrono::steady_clock::now();
    for (int ticks = 0; !stopping_ && !loss_;) {
      pump();
      // Ticks are counted, not timed: a job that was suspended as a whole has lost no rank.
      if (const auto now = std::chrono::steady_clock::now(); now >= next_tick) {
        next_tick = now + kTick;
        watch_peers(ticks++ % (kTicksEachSecond / 2) == 0);
      }
      work_.wait_for(lock, is_moving() ? 1ms : kTick);
    }
    if (!stopping_) alarms_.on_silence(loss_.value_or(""));
  }

  /// Rank 0 watches all others, and they watch it.
  void watch_peers(bool beats) {
    for (int rank = 0; rank < place_.ranks; ++rank) {
      Peer& peer = peers_[rank];
      if ((rank == 0) == (place_.rank == 0) || peer.has_left) continue;
      if (beats && !leaving_) post(rank, Header::Kind::Heartbeat);
      if (++peer.silent_ticks < kSilentSeconds * kTicksEachSecond) continue;
      loss_ = fmt::format("rank {} has been silent for {} s", rank, kSilentSeconds);
    }
  }

  void stop_keeper() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    work_.notify_one();
    if (keeper_.joinable()) keeper_.join();
  }

  const Place place_;
  const Alarms alarms_;
  OpenMpi mpi_;
  std::mutex mutex_;
  std::condition_variable work_;
  std::vector<Peer> peers_;
  Bytes piece_ = Bytes(sizeof(Header) + kPieceBytes);
  OpenMpi::Request receiving_;
  std::deque<Sending> outbox_;
  std::deque<Bytes> inbox_;
  std::optional<std::string> loss_;
  bool leaving_ = false;
  bool stopping_ = false;
  std::thread keeper_;  // last, since it starts at once
};

}  // namespace

std::unique_ptr<Link> join_job(const Link::Place& place, Alarms alarms) {
  return std::make_unique<MpiLink>(place, std::move(alarms));
}

}  // namespace quern::cluster
