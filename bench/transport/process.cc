#include "bench/transport/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace blockscale::transport {

ServerProcess::ServerProcess(std::vector<std::string> command) {
  command[0] = std::filesystem::read_symlink("/proc/self/exe").replace_filename(command[0]);
  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) throw std::system_error(errno, std::system_category(), "pipe");
  const pid_t parent = getpid();
  pid_ = fork();
  if (pid_ == 0) {
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
        dup2(ends[1], STDOUT_FILENO) >= 0 &&
        dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO) >= 0) {
      execv(arguments[0], arguments.data());
    }
    _exit(127);
  }
  close(ends[1]);
  char line[512] = {};
  const bool ready = read(ends[0], line, sizeof line - 1) > 0;
  close(ends[0]);
  if (!ready) {
    Stop();
    throw std::runtime_error("this did not start: " + absl::StrJoin(command, " "));
  }
  std::string skipped;
  std::istringstream(line) >> skipped >> skipped >> address_;
}

void ServerProcess::Stop() const {
  if (pid_ <= 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

int64_t ServerProcess::PeakBytes() const {
  std::ifstream status(absl::StrCat("/proc/", pid_, "/status"));
  for (std::string word; status >> word;) {
    if (int64_t kibibytes = 0; word == "VmHWM:" && status >> kibibytes) return kibibytes << 10;
  }
  throw std::runtime_error("the server has died");
}

}  // namespace blockscale::transport
