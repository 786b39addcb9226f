// Copy on write for a torch storage that lies on read-only memory.
//
// This file depends on the layout of c10::StorageImpl, so it ships as source and is compiled
// against the running torch. The copy runs with or without the GIL, and never waits for it.

#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <new>
#include <vector>

// From Python's stable ABI. Its headers may not be installed.
extern "C" {
int Py_IsInitialized();
int Py_AddPendingCall(int (*)(void*), void*);
void* PyObject_CallNoArgs(void*);
void Py_IncRef(void*);
void Py_DecRef(void*);
}

namespace {

// A kernel may still be reading the source after the first write. So `source` stays, and
// Python, which knows it by `ticket`, releases the memory behind it when that is safe.
struct Buffers {
  uint64_t ticket;
  c10::DataPtr source;
  c10::DataPtr copy;
};

void delete_buffers(void* buffers) { delete static_cast<Buffers*>(buffers); }

// Several locks, so that writers of different storages seldom wait for each other. They are
// not kept in Buffers, because reaching those safely already takes a lock.
std::array<std::mutex, 31> locks;

std::mutex& lock_of(const c10::StorageImpl* storage) {
  return locks[reinterpret_cast<uintptr_t>(storage) % locks.size()];
}

// The tickets of the storages that were copied, and the Python function that collects them.
std::mutex copied_lock;
auto& copied = *new std::vector<uint64_t>;  // never destroyed: a thread may write during exit
void* collector = nullptr;
bool collector_is_due = false;

int call_collector(void*) {
  {
    const std::lock_guard<std::mutex> guard(copied_lock);
    collector_is_due = false;
  }
  void* result = PyObject_CallNoArgs(collector);
  Py_DecRef(result);
  return result == nullptr ? -1 : 0;
}

// Python's main thread calls the collector between two of its instructions.
void report_copy(uint64_t ticket) {
  const std::lock_guard<std::mutex> guard(copied_lock);
  copied.push_back(ticket);
  if (!collector_is_due && Py_IsInitialized()) {
    collector_is_due = Py_AddPendingCall(call_collector, nullptr) == 0;
  }
}

void lock_all() {
  for (auto& lock : locks) lock.lock();
  copied_lock.lock();
}

void unlock_all() {
  copied_lock.unlock();
  for (auto& lock : locks) lock.unlock();
}

// A fork waits for the copies in progress, or the child would inherit a lock held for ever.
const bool fork_is_safe = pthread_atfork(lock_all, unlock_all, unlock_all) == 0;

// Most of the time of a large copy goes to page faults. A refusal costs only that time.
void prefer_huge_pages(void* data, size_t size) {
  if (size < (size_t{4} << 20)) return;
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t skip = -reinterpret_cast<uintptr_t>(data) % page;
  madvise(static_cast<char*>(data) + skip, size - skip, MADV_HUGEPAGE);
}

// glibc copies a large block past the cache. On AMD that is three times slower if both sides
// start just apart within a page, as the buffers of NumPy and torch do.
void copy_in_pieces(char* to, const char* from, size_t size) {
  constexpr size_t piece = size_t{1} << 18;
  for (size_t done = 0; done < size; done += piece) {
    std::memcpy(to + done, from + done, std::min(piece, size - done));
  }
}

// torch calls this before it hands out a writable pointer. If the allocation throws, the
// storage is as it was and the next write tries again.
void copy_before_write(c10::StorageImpl* storage) {
  const std::lock_guard<std::mutex> guard(lock_of(storage));
  c10::DataPtr& current = storage->_mutable_data_ptr_no_checks();
  auto* buffers = current.cast_context<Buffers>(delete_buffers);
  // torch has put other memory in the storage, or another writer came first.
  if (buffers == nullptr || buffers->copy) return;

  const size_t size = storage->nbytes();
  buffers->copy = c10::GetDefaultCPUAllocator()->allocate(size);
  prefer_huge_pages(buffers->copy.get(), size);
  copy_in_pieces(static_cast<char*>(buffers->copy.get()),
                 static_cast<const char*>(buffers->source.get()), size);
  // Readers take no lock. They see the old address or the new one, and both are valid.
  current = c10::DataPtr(buffers->copy.get(), current.release_context(), delete_buffers,
                         current.device());
  report_copy(buffers->ticket);
}

}  // namespace

// Make a new storage copy itself before its first write. Returns false, and changes nothing,
// unless the storage lies at `address`.
extern "C" bool torchferry_protect(uint64_t ticket, c10::StorageImpl* storage,
                                   void* address) noexcept {
  c10::DataPtr& current = storage->_mutable_data_ptr_no_checks();
  if (!fork_is_safe || current.get() != address || storage->has_materializer()) return false;
  auto* buffers = new (std::nothrow) Buffers;
  if (buffers == nullptr) return false;
  buffers->ticket = ticket;
  buffers->source = std::move(current);
  current = c10::DataPtr(address, buffers, delete_buffers, buffers->source.device());
  storage->set_materializer(copy_before_write);
  return true;
}

// Have `function` called soon after any storage is copied. It is kept for ever.
extern "C" void torchferry_call_after_copies(void* function) noexcept {
  Py_IncRef(function);
  collector = function;
}

// The ticket of a storage that was copied, each once, or 0 if there is none.
extern "C" uint64_t torchferry_next_copied() noexcept {
  const std::lock_guard<std::mutex> guard(copied_lock);
  if (copied.empty()) return 0;
  const uint64_t ticket = copied.back();
  copied.pop_back();
  return ticket;
}
