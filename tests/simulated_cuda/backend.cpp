// The kernels of the simulated devices: the CPU's, run on aliases, behind the rules of CUDA.

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "device.h"

namespace simulated
{
namespace
{

using at::IntArrayRef;
using at::Tensor;
using std::optional;

const c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

// A CPU tensor on the memory of `tensor`.
Tensor host_alias(const Tensor &tensor)
{
    auto *owner = new c10::Storage(tensor.storage());
    c10::DataPtr data(
        const_cast<void *>(owner->data()), owner,
        [](void *context) { delete static_cast<c10::Storage *>(context); }, c10::Device(c10::kCPU));
    Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(c10::Storage::use_byte_size_t(), owner->nbytes(), std::move(data)),
        c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                       tensor.storage_offset());
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    return alias;
}

// Allocation

c10::ScalarType check_allocation(optional<c10::ScalarType> dtype, optional<bool> pin)
{
    TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
    c10::ScalarType type = c10::dtype_or_default(dtype);
    bool is_double = type == at::kDouble || type == at::kComplexDouble;
    TORCH_CHECK_TYPE(!(is_double && simulated_lacks_float64), "this device has no float64");
    return type;
}

Tensor empty(IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>,
             optional<c10::Device> device, optional<bool> pin, optional<c10::MemoryFormat> format)
{
    c10::DeviceGuard guard(device.value_or(c10::Device(c10::kCUDA)));
    return at::detail::empty_generic(size, &immortal<DeviceAllocator>(), kCudaKeys,
                                     check_allocation(dtype, pin), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<c10::ScalarType> dtype,
                     optional<c10::Layout>, optional<c10::Device> device, optional<bool> pin)
{
    c10::DeviceGuard guard(device.value_or(c10::Device(c10::kCUDA)));
    return at::detail::empty_strided_generic(size, stride, &immortal<DeviceAllocator>(), kCudaKeys,
                                             check_allocation(dtype, pin));
}

void resize_storage(c10::StorageImpl *storage, size_t size)
{
    c10::DeviceGuard guard(storage->device());
    c10::DataPtr data = immortal<DeviceAllocator>().allocate(size);
    if (size_t kept = std::min(size, storage->nbytes())) memcpy(data.get(), storage->data(), kept);
    storage->set_data_ptr_noswap(std::move(data));
    storage->set_nbytes(size);
}

const Tensor &resize(const Tensor &tensor, IntArrayRef size, optional<c10::MemoryFormat> format)
{
    if (tensor.sizes() == size && !format) return tensor;
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    const c10::Storage &storage = tensor.storage();
    size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
    if (tensor.numel() > 0 && needed > storage.nbytes()) {
        resize_storage(storage.unsafeGetStorageImpl(), needed);
    }
    if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
    return tensor;
}

Tensor &set_storage(Tensor &tensor, c10::Storage storage, int64_t offset, IntArrayRef size,
                    IntArrayRef stride)
{
    c10::TensorImpl *impl = tensor.unsafeGetTensorImpl();
    impl->set_storage_keep_dtype(std::move(storage));
    impl->set_storage_offset(offset);
    if (stride.data() == nullptr) {
        impl->set_sizes_contiguous(size);
    } else {
        impl->set_sizes_and_strides(size, stride);
    }
    return tensor;
}

Tensor as_strided(const Tensor &tensor, IntArrayRef size, IntArrayRef stride,
                  optional<int64_t> offset)
{
    return at::native::as_strided_tensorimpl(tensor, size, stride, offset);
}

// Copies

Tensor &copy(Tensor &to, const Tensor &from, bool non_blocking)
{
    if (to.is_meta()) return to;
    TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
    if (from._is_zerotensor()) return to.zero_();
    if (to.numel() == 0) return to;
    start_kernel();
    bool crosses = to.is_cpu() != from.is_cpu();
    const Tensor &on_host = to.is_cpu() ? to : from;
    if (crosses && non_blocking && to.dtype() == from.dtype() &&
        PinnedAllocator::owns(on_host.const_data_ptr())) {
        // A download shows the device as it is now. An upload reads the host as late as it may.
        enqueue(host_alias(to), to.is_cpu() ? host_alias(from).clone() : host_alias(from),
                to.is_cuda());
        return to;
    }
    if (crosses && !non_blocking) wait();
    Tensor target = to.is_cuda() ? host_alias(to) : to;
    target.copy_(from.is_cuda() ? host_alias(from) : from);
    return to;
}

// Every other operator

// `value` with `convert` applied to each tensor in it.
template <class Convert> c10::IValue map_tensors(const c10::IValue &value, Convert convert)
{
    auto if_defined = [&](const Tensor &tensor) {
        return tensor.defined() ? convert(tensor) : tensor;
    };
    if (value.isTensor()) return if_defined(value.toTensor());
    if (value.isTensorList()) {
        c10::List<Tensor> list;
        for (const Tensor &tensor : value.toTensorVector()) list.push_back(if_defined(tensor));
        return list;
    }
    if (!value.isOptionalTensorList()) return value;
    c10::List<optional<Tensor>> list;
    for (const auto &tensor : value.toOptionalTensorVector()) {
        list.push_back(tensor ? optional(if_defined(*tensor)) : tensor);
    }
    return list;
}

// One call of an operator, on its way to the CPU's kernel and back.
class Call
{
  public:
    explicit Call(const c10::FunctionSchema &schema)
        : name_(schema.name().substr(schema.name().find("::") + 2))
    {
    }

    c10::IValue to_host(const c10::IValue &value, const c10::Argument &argument)
    {
        if (value.isDevice() && value.toDevice().is_cuda()) {
            device_ = value.toDevice();
            return c10::Device(c10::kCPU);
        }
        bool is_written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
        bool is_index = argument.name() == "indices" && name_.find("index") != std::string::npos;
        return map_tensors(value, [&](const Tensor &tensor) {
            if (!dtype_) dtype_ = tensor.scalar_type();
            if (!tensor.is_cuda()) {
                // CUDA's kernels take scalars and indices from the host, and nothing else.
                TORCH_CHECK(
                    is_index || (tensor.dim() == 0 && !is_written), name_,
                    ": Expected all tensors to be on the same device, but found cuda and cpu");
                return tensor;
            }
            TORCH_CHECK(!device_ || device_ == tensor.device(), name_,
                        ": Expected all tensors to be on the same device, but found two");
            device_ = tensor.device();
            if (!is_written) return host_alias(tensor);
            // The CPU's kernel may resize it, which an alias does not allow.
            return written_.emplace_back(tensor, host_alias(tensor).clone()).second;
        });
    }

    void apply_rules() const
    {
        static const std::set<std::string> products{"addmm", "addmv", "baddbmm", "bmm",
                                                    "dot",   "mm",    "vdot"};
        // The host needs a value or a size from these.
        static const std::set<std::string> waiting{"_local_scalar_dense",
                                                   "_unique2",
                                                   "bincount",
                                                   "equal",
                                                   "nonzero",
                                                   "masked_select",
                                                   "repeat_interleave",
                                                   "unique_consecutive",
                                                   "unique_dim"};
        TORCH_CHECK_NOT_IMPLEMENTED(!products.count(name_) || !c10::isIntegralType(*dtype_, true),
                                    '"', name_, "_cuda\" not implemented for '", *dtype_, "'");
        if (waiting.count(name_)) wait();
    }

    void write_back() const
    {
        for (const auto &[tensor, result] : written_) {
            host_alias(resize(tensor, result.sizes(), {})).copy_(result);
        }
    }

    c10::IValue to_device(const c10::IValue &value) const
    {
        return map_tensors(value, [&](const Tensor &result) {
            if (result.layout() != at::kStrided) return result;
            for (const auto &[tensor, stand_in] : written_) {
                if (result.is_same(stand_in)) return tensor;
            }
            Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
            Tensor made = simulated::empty_strided(dense.sizes(), dense.strides(),
                                                   dense.scalar_type(), {}, device_, {});
            host_alias(made).copy_(dense);
            return made;
        });
    }

  private:
    std::string name_;
    optional<c10::Device> device_;
    optional<c10::ScalarType> dtype_; // of the first tensor
    std::vector<std::pair<Tensor, Tensor>> written_;
};

void run_on_cpu(const c10::OperatorHandle &op, torch::jit::Stack *stack)
{
    start_kernel();
    Call call(op.schema());
    const auto &arguments = op.schema().arguments();
    size_t first = stack->size() - arguments.size();
    for (size_t i = 0; i < arguments.size(); i++) {
        (*stack)[first + i] = call.to_host((*stack)[first + i], arguments[i]);
    }
    call.apply_rules();
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    call.write_back();
    for (size_t i = first; i < stack->size(); i++) (*stack)[i] = call.to_device((*stack)[i]);
}

} // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY_IMPL(_, CUDA, library)
{
    library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// These allocate or make views, which a trip through the CPU would not keep.
TORCH_LIBRARY_IMPL(aten, CUDA, library)
{
    library.impl("_reshape_alias", at::native::_reshape_alias);
    library.impl("as_strided", simulated::as_strided);
    library.impl("copy_", simulated::copy);
    library.impl("empty.memory_format", simulated::empty);
    library.impl("empty_strided", simulated::empty_strided);
    library.impl("resize_", simulated::resize);
    library.impl("set_.source_Storage",
                 static_cast<Tensor &(*)(Tensor &, c10::Storage)>(at::native::set_));
    library.impl("set_.source_Storage_storage_offset", set_storage);
    library.impl("set_.source_Tensor", at::native::set_tensor_);
    library.impl("unfold", at::native::unfold);
    library.impl("view", at::native::view);
    library.impl("view_as_complex", at::native::view_as_complex);
    library.impl("view_as_real", at::native::view_as_real);
}

} // namespace simulated

namespace at
{
using CUDAHooks = simulated::Hooks; // torch looks its hooks up by this name
REGISTER_CUDA_HOOKS(CUDAHooks)
} // namespace at

// For the Python side. A negative device or stream changes nothing. Both give the previous one.
extern "C" {
int simulated_device(int index)
{
    return std::exchange(simulated::current_device, index < 0 ? simulated::current_device : index);
}
int simulated_stream(int number)
{
    return std::exchange(simulated::current_stream,
                         number < 0 ? simulated::current_stream : number);
}
void simulated_resize_storage(c10::StorageImpl *storage, size_t size)
{
    simulated::resize_storage(storage, size);
}
void simulated_wait(int stream) { simulated::finish_copies(stream, false); }
void simulated_finish_uploads(int stream) { simulated::finish_copies(stream, true); }
}
