// Under qemu: runs the kernels on the client's tensors, at the addresses that they have there.
// Each page is fetched when it is first touched, and the bytes that a kernel changed are sent back.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <deque>
#include <vector>

#include "calls.h"
#include "cpu/runtime.h"

namespace {

constexpr int kSocket = 0, kClientMemory = 1;
constexpr int64_t kPageSize = 4096;

struct Page {
  char* address;
  std::array<char, kPageSize> before;
};
std::deque<Page> fetched;

void fetch(int, siginfo_t* fault, void*) {
  const auto at = reinterpret_cast<int64_t>(fault->si_addr) / kPageSize * kPageSize;
  Page& page = fetched.emplace_back(Page{reinterpret_cast<char*>(at), {}});
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  if (pread(kClientMemory, page.before.data(), kPageSize, at) != kPageSize ||
      mmap(page.address, kPageSize, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) {
    _exit(1);
  }
  std::copy(page.before.begin(), page.before.end(), page.address);
}

// Only runs of changed bytes are written, since the client's other threads may own the rest.
void send_back() {
  for (const Page& page : fetched) {
    for (int64_t begin = 0, end; begin < kPageSize; begin = end + 1) {
      for (end = begin; end < kPageSize && page.address[end] != page.before[end];) ++end;
      const char* run = page.address + begin;
      if (end > begin && pwrite(kClientMemory, run, end - begin, off_t(run)) < 0) _exit(1);
    }
    munmap(page.address, kPageSize);
  }
  fetched.clear();
}

struct Scratch final : rdfml::Context {
  std::vector<void*> blocks;
  void* allocate(int64_t bytes) override {
    return blocks.emplace_back(aligned_alloc(64, (bytes / 64 + 1) * 64));
  }
  ~Scratch() {
    for (void* block : blocks) free(block);
  }
};

void launch(const Call& call) {
  Scratch scratch;
#define RUN(number, Args)    \
  if (call.kernel == number) \
    rdfml::baseline::run(*static_cast<const rdfml::Args*>(call.args), scratch);
  RDFML_CALLS(RUN)
}

}  // namespace

namespace rdfml {
void parallel_ranges(int64_t tasks, int64_t, RangeFunction function, const void* closure) {
  function(closure, 0, tasks);
}
int64_t thread_count() {
  return 1;
}
}  // namespace rdfml

int main() {
  struct sigaction action{};
  action.sa_sigaction = fetch, action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  for (Call call; read(kSocket, &call, sizeof call) == sizeof call;) {
    // qemu does not resume every instruction exactly after a fault, so only a run with none counts.
    for (size_t known = -1; known != fetched.size(); launch(call)) {
      known = fetched.size();
      for (const Page& page : fetched)
        std::copy(page.before.begin(), page.before.end(), page.address);
    }
    send_back();
    if (write(kSocket, "", 1) != 1) return 1;
  }
}
