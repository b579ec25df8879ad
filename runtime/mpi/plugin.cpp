// All that touches MPI. It is a plug-in, so that only a launched run needs MPI to be installed.

#include <mpi.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <list>
#include <stdexcept>

#include "rondo/runtime/hosts/messenger.h"

namespace rondo {
namespace {

// MPI starts once in a process, so it is shut down only when that exits.
std::atomic<int> unfinished_runs = 0;

void finalize() {
  int is_over = 0;
  MPI_Finalized(&is_over);
  if (is_over == 0 && unfinished_runs == 0) MPI_Finalize();
}

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw std::runtime_error("MPI: " + std::string(text.data(), length));
}

void initialize() {
  int has_begun = 0;
  int level = 0;
  check(MPI_Initialized(&has_begun));
  if (has_begun == 0) {
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level));
    std::atexit(finalize);
  }
  check(MPI_Query_thread(&level));
  if (level < MPI_THREAD_SERIALIZED)
    throw std::runtime_error("MPI was started with less than MPI_THREAD_SERIALIZED");
}

bool has_ended(MPI_Request& request) {
  int flag = 0;
  check(MPI_Test(&request, &flag, MPI_STATUS_IGNORE));
  return flag != 0;
}

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): requests are tested, never waited for
class Mpi final : public Messenger {
 public:
  Mpi() {
    initialize();
    ++unfinished_runs;
    for (MPI_Comm& channel : channels_) {
      check(MPI_Comm_dup(MPI_COMM_WORLD, &channel));
      check(MPI_Comm_set_errhandler(channel, MPI_ERRORS_RETURN));
    }
    check(MPI_Comm_rank(notes(), &rank_));
    check(MPI_Comm_size(notes(), &size_));
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  Test all_to_all(Channel channel, const void* from, const Layout& sent, void* to,
                  const Layout& received) override {
    MPI_Request request{};
    check(MPI_Ialltoallv(from, sent.sizes.data(), sent.offsets.data(), MPI_BYTE, to,
                         received.sizes.data(), received.offsets.data(), MPI_BYTE,
                         channels_[static_cast<int>(channel)], &request));
    return [request]() mutable { return has_ended(request); };
  }

  Test all_gather(Channel channel, void* data, const Layout& layout) override {
    MPI_Request request{};
    check(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_BYTE, data, layout.sizes.data(),
                          layout.offsets.data(), MPI_BYTE, channels_[static_cast<int>(channel)],
                          &request));
    return [request]() mutable { return has_ended(request); };
  }

  void post(int to, const std::string& text) override {
    Posted& note = posted_.emplace_back(Posted{text});
    check(MPI_Isend(note.text.data(), static_cast<int>(text.size()), MPI_CHAR, to, 0, notes(),
                    &note.request));
  }

  std::optional<Note> take_note() override {
    posted_.remove_if([](Posted& note) { return has_ended(note.request); });
    int has_come = 0;
    MPI_Status status;
    check(MPI_Iprobe(MPI_ANY_SOURCE, 0, notes(), &has_come, &status));
    if (has_come == 0) return std::nullopt;
    int length = 0;
    check(MPI_Get_count(&status, MPI_CHAR, &length));
    Note note{status.MPI_SOURCE, std::string(length, ' ')};
    check(MPI_Recv(note.text.data(), length, MPI_CHAR, note.from, 0, notes(), MPI_STATUS_IGNORE));
    return note;
  }

  void end() override {
    for (Posted& note : posted_) check(MPI_Wait(&note.request, MPI_STATUS_IGNORE));
    --unfinished_runs;
  }

 private:
  struct Posted {
    std::string text;
    MPI_Request request{};
  };

  MPI_Comm notes() const { return channels_.back(); }

  // They are never freed, or a later run's could be handed this one's last notes.
  std::array<MPI_Comm, 4> channels_{};
  int rank_ = 0;
  int size_ = 0;
  std::list<Posted> posted_;
};
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

}  // namespace
}  // namespace rondo

rondo::Messenger* rondo_open_mpi_1() { return new rondo::Mpi; }
