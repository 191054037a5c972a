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

Bytes packet(Header::Kind kind, int rank, std::span<const std::byte> piece = {}) {
  const Header header = {kind, rank, static_cast<uint32_t>(piece.size())};
  Bytes bytes(sizeof header + piece.size());
  std::memcpy(bytes.data(), &header, sizeof header);
  std::ranges::copy(piece, bytes.begin() + sizeof header);
  return bytes;
}

/// Open MPI moves data only while it is called, and may never return once a peer has died. So only
/// a thread of the link's own calls it, without the lock, and the caller waits for that thread.
class MpiLink final : public Link {
 public:
  MpiLink(const Place& place, Alarms alarms)
      : place_(place),
        alarms_(std::move(alarms)),
        peers_(place.ranks),
        carrier_([this] { carry(); }) {}

  ~MpiLink() override { stop_carrier(); }

  const Place& place() const override { return place_; }

  void send(int rank, Bytes message) override {
    const std::scoped_lock lock(mutex_);
    check();
    for (std::span rest(message); !rest.empty();) {
      const std::span piece = rest.first(std::min(rest.size(), kPieceBytes));
      rest = rest.subspan(piece.size());
      const auto kind = rest.empty() ? Header::Kind::LastPiece : Header::Kind::Piece;
      outbox_.push_back({rank, packet(kind, place_.rank, piece)});
    }
    stir();
  }

  std::optional<Bytes> receive() override {
    std::unique_lock lock(mutex_);
    await(lock, [&] { return !inbox_.empty() || peers_[0].has_left; });
    if (peers_[0].has_left) return std::nullopt;
    Bytes message = std::move(inbox_.front());
    inbox_.pop_front();
    return message;
  }

  // A farewell is the last that a rank sends, so nothing is under way once all have arrived.
  void close() override {
    std::unique_lock lock(mutex_);
    for (int rank = 0; rank < place_.ranks; ++rank) {
      outbox_.push_back({rank, packet(Header::Kind::Farewell, place_.rank)});
    }
    leaving_ = true;
    stir();
    await(lock, [&] {
      return outbox_.empty() && !is_sending_ && std::ranges::all_of(peers_, &Peer::has_left);
    });
    lock.unlock();
    stop_carrier();
    mpi_.finish(receiving_);
  }

 private:
  struct Peer {
    Bytes arriving;
    int silent_ticks = 0;
    bool has_left = false;
  };
  struct Sending {
    int rank;
    Bytes bytes;
    OpenMpi::Request request = nullptr;
  };

  void check() const {
    require(!loss_, "{}", loss_.value_or(""));
    require(!alarms_.told_to_end(), "mpirun is ending the job: a rank has died, or it was stopped");
  }

  void stir() {
    quiet_ = {};
    work_.notify_one();
  }

  void await(std::unique_lock<std::mutex>& lock, const auto& ready) {
    while (!ready()) {
      check();
      if (!std::exchange(awaited_, true)) stir();
      news_.wait_for(lock, kTick);
    }
  }

  void carry() {
    std::unique_lock lock(mutex_);
    auto next_tick = std::chrono::steady_clock::now();
    for (int ticks = 0; !stopping_ && !loss_;) {
      const bool moved = pump(lock);
      // Ticks are counted, not timed: a job that was suspended as a whole has lost no rank.
      if (const auto now = std::chrono::steady_clock::now(); now >= next_tick) {
        next_tick = now + kTick;
        watch_peers(ticks++ % (kTicksEachSecond / 2) == 0);
      }
      if (!moved && outbox_.empty()) rest(lock);
    }
    if (!stopping_) alarms_.on_silence(loss_.value_or(""));
  }

  /// Returns whether a piece has arrived.
  bool pump(std::unique_lock<std::mutex>& lock) {
    const size_t started = sending_.size();
    std::ranges::move(outbox_, std::back_inserter(sending_));
    outbox_.clear();
    is_sending_ = !sending_.empty();
    lock.unlock();
    for (Sending& each : std::span(sending_).subspan(started)) {
      each.request = mpi_.send(each.bytes.data(), each.bytes.size(), each.rank);
    }
    for (Sending& each : sending_) mpi_.is_done(each.request);
    std::erase_if(sending_, [](const Sending& each) { return each.request == nullptr; });
    if (receiving_ == nullptr) receiving_ = mpi_.receive(piece_.data(), piece_.size());
    const bool arrived = mpi_.is_done(receiving_);
    lock.lock();
    is_sending_ = !sending_.empty();
    if (arrived) take_piece();
    return arrived;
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
    if (header.kind == Header::Kind::Heartbeat) return;
    quiet_ = {};
    peer.has_left |= header.kind == Header::Kind::Farewell;
    const auto body = piece_.begin() + sizeof header;
    peer.arriving.insert(peer.arriving.end(), body, body + header.bytes);
    if (header.kind == Header::Kind::Piece) return;
    if (header.kind == Header::Kind::LastPiece) inbox_.push_back(std::exchange(peer.arriving, {}));
    awaited_ = false;
    news_.notify_one();
  }

  /// For a small share of the time since anything happened, so that an idle job takes next to no
  /// processor time. It spins only while the caller waits, and so has a core to spare.
  void rest(std::unique_lock<std::mutex>& lock) {
    const double share = quiet_.seconds() / (awaited_ ? 100 : 2);
    if (awaited_ && share < 20e-6) {
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
    } else {
      const double shortest = awaited_ || is_sending_ ? 20e-6 : 2e-3;
      const double longest = is_sending_ ? 1e-3 : 5e-3;
      work_.wait_for(lock, std::chrono::duration<double>(std::clamp(share, shortest, longest)));
    }
  }

  /// Rank 0 watches all others, and they watch it.
  void watch_peers(bool beats) {
    for (int rank = 0; rank < place_.ranks; ++rank) {
      Peer& peer = peers_[rank];
      if ((rank == 0) == (place_.rank == 0) || peer.has_left) continue;
      if (beats && !leaving_)
        outbox_.push_back({rank, packet(Header::Kind::Heartbeat, place_.rank)});
      if (++peer.silent_ticks < kSilentSeconds * kTicksEachSecond) continue;
      loss_ = fmt::format("rank {} has been silent for {} s", rank, kSilentSeconds);
    }
  }

  void stop_carrier() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    work_.notify_one();
    if (carrier_.joinable()) carrier_.join();
  }

  const Place place_;
  const Alarms alarms_;

  // The carrier's own.
  OpenMpi mpi_;
  Bytes piece_ = Bytes(sizeof(Header) + kPieceBytes);
  OpenMpi::Request receiving_ = nullptr;
  std::vector<Sending> sending_;

  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable news_;
  std::vector<Peer> peers_;
  std::vector<Sending> outbox_;
  std::deque<Bytes> inbox_;
  std::optional<std::string> loss_;
  Stopwatch quiet_;
  bool awaited_ = false;
  bool is_sending_ = false;
  bool leaving_ = false;
  bool stopping_ = false;

  std::thread carrier_;  // last, since it starts at once
};

}  // namespace

std::unique_ptr<Link> join_job(const Link::Place& place, Alarms alarms) {
  return std::make_unique<MpiLink>(place, std::move(alarms));
}

}  // namespace quern::cluster
