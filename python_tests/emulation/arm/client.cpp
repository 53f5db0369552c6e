// In the tests' process: hands each launch to the server, and waits until it is done.
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <stdexcept>

#include "calls.h"

namespace {

// The server gets a socket as its standard input, and this process's memory as its standard output.
int start_server() {
  int ends[2];
  const int memory = open("/proc/self/mem", O_RDWR);
  if (memory < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return -1;
  if (fork() == 0) {
    dup2(ends[1], 0), dup2(memory, 1);
    execlp("qemu-aarch64", "qemu-aarch64", getenv("RDFML_ARM_SERVER"), nullptr);
    _exit(1);
  }
  close(ends[1]), close(memory);
  return ends[0];
}

void forward(Call call) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  static const int server = start_server();
  char done;
  if (send(server, &call, sizeof call, MSG_NOSIGNAL) < 0 || read(server, &done, 1) != 1) {
    throw std::runtime_error("the aarch64 kernel crashed");
  }
}

}  // namespace

namespace rdfml {
#define FORWARD(number, Args)               \
  template <>                               \
  void launch(const Args& args, Context&) { \
    forward({number, &args});               \
  }
RDFML_CALLS(FORWARD)
}  // namespace rdfml
