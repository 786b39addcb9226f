// The memory, the streams and the hooks of the simulated devices.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>
#include <map>
#include <mutex>
#include <vector>

// Python sets these. The modes are those of torch.cuda.set_sync_debug_mode.
extern "C" {
int simulated_sync_mode = 0;
int simulated_lacks_float64 = 0;
}

namespace simulated
{

constexpr c10::DeviceIndex kDeviceCount = 2;
constexpr int kAllStreams = -1;

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local int current_stream = 0;
inline std::recursive_mutex mutex;

// Never destroyed, since tensors may outlive this library's statics.
template <class T> T &immortal()
{
    static T *value = new T;
    return *value;
}

// Memory

inline void *allocate_poisoned(size_t size)
{
    if (size == 0) return nullptr;
    void *data = aligned_alloc(512, (size + 511) / 512 * 512);
    TORCH_CHECK(data != nullptr, "CUDA out of memory");
    return memset(data, 0xFF, size);
}

struct DeviceAllocator : c10::Allocator {
    using Blocks = std::map<const void *, c10::DeviceIndex>;

    static c10::DeviceIndex device_of(const void *data)
    {
        std::lock_guard lock(mutex);
        auto block = immortal<Blocks>().upper_bound(data);
        return block == immortal<Blocks>().begin() ? current_device : (--block)->second;
    }
    static void release(void *data)
    {
        std::lock_guard lock(mutex);
        immortal<Blocks>().erase(data);
        free(data);
    }
    c10::DataPtr allocate(size_t size) override
    {
        std::lock_guard lock(mutex);
        void *data = allocate_poisoned(size);
        if (data != nullptr) immortal<Blocks>()[data] = current_device;
        return {data, data, release, c10::Device(c10::kCUDA, current_device)};
    }
    void copy_data(void *to, const void *from, size_t size) const override
    {
        memcpy(to, from, size);
    }
};

struct PinnedAllocator : c10::Allocator {
    using Sizes = std::map<const char *, size_t>;

    static bool owns(const void *data)
    {
        std::lock_guard lock(mutex);
        const auto *address = static_cast<const char *>(data);
        auto block = immortal<Sizes>().upper_bound(address);
        if (block == immortal<Sizes>().begin()) return false;
        --block;
        return address < block->first + block->second;
    }
    static void release(void *data)
    {
        std::lock_guard lock(mutex);
        immortal<Sizes>().erase(static_cast<char *>(data));
        free(data);
    }
    c10::DataPtr allocate(size_t size) override
    {
        std::lock_guard lock(mutex);
        void *data = allocate_poisoned(size);
        if (data != nullptr) immortal<Sizes>()[static_cast<char *>(data)] = size;
        return {data, data, release, c10::Device(c10::kCPU)};
    }
    void copy_data(void *to, const void *from, size_t size) const override
    {
        memcpy(to, from, size);
    }
};

// Streams

// A copy between CPU aliases that a stream has accepted and not yet made.
struct Copy {
    at::Tensor to, from;
    int stream;
    bool is_upload;
};

inline void enqueue(at::Tensor to, at::Tensor from, bool is_upload)
{
    std::lock_guard lock(mutex);
    immortal<std::vector<Copy>>().push_back({to, from, current_stream, is_upload});
}

inline void finish_copies(int stream, bool only_uploads)
{
    std::lock_guard lock(mutex);
    c10::InferenceMode no_autograd;
    std::erase_if(immortal<std::vector<Copy>>(), [&](const Copy &copy) {
        if (stream != kAllStreams && copy.stream != stream) return false;
        if (only_uploads && !copy.is_upload) return false;
        copy.to.copy_(copy.from);
        return true;
    });
}

// Work on a stream comes after that stream's uploads. Another stream may find them unfinished.
inline void start_kernel() { finish_copies(current_stream, true); }

// The host waits for the current stream. Only then do downloads arrive.
inline void wait()
{
    TORCH_CHECK(simulated_sync_mode != 2, "called a synchronizing CUDA operation");
    if (simulated_sync_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
    finish_copies(current_stream, false);
}

// What torch asks of a kind of device

struct Guard : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override { return c10::kCUDA; }
    c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
    c10::Device getDevice() const override { return {c10::kCUDA, current_device}; }
    void setDevice(c10::Device device) const override
    {
        TORCH_CHECK(device.index() < kDeviceCount, "CUDA error: invalid device ordinal");
        uncheckedSetDevice(device);
    }
    void uncheckedSetDevice(c10::Device device) const noexcept override
    {
        if (device.has_index()) current_device = device.index();
    }
    c10::Device exchangeDevice(c10::Device device) const override
    {
        c10::Device previous = getDevice();
        setDevice(device);
        return previous;
    }

    // Only torch.cuda's Python functions switch streams. The C++ side sees the default one.
    c10::Stream getStream(c10::Device device) const override
    {
        return c10::Stream(c10::Stream::DEFAULT, device);
    }
    c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
    c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
    c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
    void record(void **, const c10::Stream &, c10::DeviceIndex, c10::EventFlag) const override {}
    void block(void *, const c10::Stream &) const override {}
    bool queryEvent(void *) const override { return true; }
    bool queryStream(const c10::Stream &) const override { return true; }
    void synchronizeStream(const c10::Stream &) const override { wait(); }
    void synchronizeDevice(c10::DeviceIndex) const override { wait(); }
};

struct Hooks : at::CUDAHooksInterface {
    explicit Hooks(at::CUDAHooksArgs) { c10::SetAllocator(c10::kCUDA, getCUDADeviceAllocator()); }
    void init() const override {}
    bool hasCUDA() const override { return true; }
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    bool isPinnedPtr(const void *data) const override { return PinnedAllocator::owns(data); }
    c10::DeviceIndex deviceCount() const override { return kDeviceCount; }
    c10::DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
    c10::DeviceIndex current_device() const override { return getCurrentDevice(); }
    c10::Device getDeviceFromPtr(void *data) const override
    {
        return {c10::kCUDA, DeviceAllocator::device_of(data)};
    }
    c10::Allocator *getPinnedMemoryAllocator() const override
    {
        return &immortal<PinnedAllocator>();
    }
    c10::Allocator *getCUDADeviceAllocator() const override { return &immortal<DeviceAllocator>(); }
};

} // namespace simulated
