/* Writes to an output: the elements of a view, cast on the way, or the pad value. */
#include "number.h"

#if defined(__SSE2__) || defined(_M_X64)
#include <emmintrin.h>
#define HAS_STREAMING_STORES
#endif

/* Below this, giving up the GIL and waiting for it again costs more than the copy. */
#define BULK_BYTES (1 << 17)
/* From this size an output does not stay in the cache. */
#define STREAMED_BYTES (1 << 23)
/* Elements copied between two checks for signals. */
#define SLICE (1 << 24)

typedef struct {
    Py_ssize_t length, from_stride, to_stride, index;
} Axis;

/* A copy in progress. It holds no Python object, so it can advance without the GIL. */
typedef struct {
    Kind from_kind, to_kind;
    bool streams;
    const char *from;
    char *to;
    int ndim;
    Axis axes[NPY_MAXDIMS + 1]; /* innermost first */
} Copy;

Output output_of(Kind kind, Py_ssize_t bytes)
{
    return (Output){.kind = kind, .streams = bytes >= STREAMED_BYTES};
}

/* memcpy with stores that bypass the cache. An ordinary store first reads the line it changes. */
static void stream(char *to, const char *from, Py_ssize_t bytes)
{
    Py_ssize_t done = 0;
#ifdef HAS_STREAMING_STORES
    done = Py_MIN(bytes, (Py_ssize_t)(-(uintptr_t)to % 64));
    memcpy(to, from, done);
    for (; done + 64 <= bytes; done += 64) {
        for (int i = 0; i < 4; i++) {
            _mm_stream_si128(
                (__m128i *)(to + done) + i,
                _mm_loadu_si128((const __m128i *)(const void *)(from + done + 16 * i)));
        }
    }
    _mm_sfence();
#endif
    memcpy(to + done, from + done, bytes - done);
}

void copy_bytes(char *to, const char *from, Py_ssize_t bytes, bool streams)
{
    if (streams && bytes >= 4096) {
        stream(to, from, bytes);
    } else {
        memcpy(to, from, bytes);
    }
}

/* Whether the compiler turns this cast of adjacent elements into vector instructions. */
static inline Py_ALWAYS_INLINE bool vectorizes(Kind from, Kind to)
{
    if (from == K_F16 || from >= K_C64) return false;
    return to == K_F32 || to == K_F64 || (to == K_I64 && from <= K_I64 && from != K_U64);
}

bool is_fast_cast(Kind from, Kind to) { return from == to || vectorizes(from, to); }

static inline Py_ALWAYS_INLINE bool convert(Kind from_kind, Kind to_kind, const char *from,
                                            char *to, Axis axis, Py_ssize_t count)
{
    Py_ssize_t from_size = kind_size(from_kind), to_size = kind_size(to_kind);
    if (from_kind != to_kind && vectorizes(from_kind, to_kind) && axis.from_stride == from_size &&
        axis.to_stride == to_size) {
        for (Py_ssize_t i = 0; i < count; i++) {
            store(to_kind, to + i * to_size, load(from_kind, from + i * from_size));
        }
        return true;
    }
    for (; count > 0; count--, from += axis.from_stride, to += axis.to_stride) {
        if (from_kind == to_kind) {
            memcpy(to, from, to_size);
        } else if (!store(to_kind, to, load(from_kind, from))) {
            return false;
        }
    }
    return true;
}

#define CONVERT_FROM(kind, name, size)                                                             \
    case kind: return convert(kind, to_kind, copy->from, copy->to, copy->axes[0], count);

static inline Py_ALWAYS_INLINE bool convert_to(Kind to_kind, const Copy *copy, Py_ssize_t count)
{
    switch (copy->from_kind) {
        FOR_EACH_KIND(CONVERT_FROM)
    default: return false;
    }
}

#define CONVERT_TO(kind, name, size)                                                               \
    case kind: return convert_to(kind, copy, count);

static bool copy_run(const Copy *copy, Py_ssize_t count)
{
    Py_ssize_t size = kind_size(copy->to_kind);
    const Axis *inner = copy->axes;
    if (copy->from_kind == copy->to_kind && inner->from_stride == size &&
        inner->to_stride == size) {
        copy_bytes(copy->to, copy->from, count * size, copy->streams);
        return true;
    }
    switch (copy->to_kind) {
        FOR_EACH_KIND(CONVERT_TO)
    default: return false;
    }
}

/* Copies the next `count` elements. Returns false at a value that does not fit. */
static bool advance(Copy *copy, Py_ssize_t count)
{
    while (count > 0) {
        Py_ssize_t step = Py_MIN(count, copy->axes[0].length - copy->axes[0].index);
        if (!copy_run(copy, step)) return false;
        count -= step;
        for (Axis *axis = copy->axes; axis < copy->axes + copy->ndim; axis++, step = 1) {
            bool carry = axis->index + step == axis->length;
            Py_ssize_t move = carry ? -axis->index : step;
            axis->index += move;
            copy->from += move * axis->from_stride;
            copy->to += move * axis->to_stride;
            if (!carry) break;
        }
    }
    return true;
}

/* Lists the axes, and merges neighbours that are contiguous in both the view and the output. */
static void plan_axes(Copy *copy, const View *view, const Py_ssize_t *strides)
{
    Axis *last = copy->axes;
    *last = (Axis){1, 0, 0, 0};
    for (int d = view->ndim - 1; d >= 0; d--) {
        Axis axis = {view->shape[d], view->strides[d], strides[d], 0};
        if (axis.length == 1) continue;
        if (last->length == 1) {
            *last = axis;
        } else if (axis.from_stride == last->from_stride * last->length &&
                   axis.to_stride == last->to_stride * last->length) {
            last->length *= axis.length;
        } else {
            *++last = axis;
        }
    }
    copy->ndim = (int)(last - copy->axes) + 1;
}

/* Copies `view` to `to`, which has `strides`. A large copy lets other Python code run. */
Status copy_view(Output *out, const View *view, const Py_ssize_t *strides, char *to)
{
    /* The dtypes alone rule this cast out, even where there are no elements. */
    if (view->kind >= K_C64 && out->kind < K_C64 && out->kind != K_BOOL) return DECLINED;
    if (view->ndim > NPY_MAXDIMS) return DECLINED;
    Py_ssize_t left = count_elements(view);
    if (left == 0) return DONE;

    Copy copy;
    copy.from_kind = view->kind;
    copy.to_kind = out->kind;
    copy.streams = out->streams;
    copy.from = view->data;
    copy.to = to;
    plan_axes(&copy, view, strides);
    if (left * kind_size(out->kind) < BULK_BYTES) {
        out->work += left;
        return advance(&copy, left) ? DONE : DECLINED;
    }

    /* Another thread may drop the owner from its list. A signal handler could resize the storage of
     * a tensor, so a tensor is copied in one step. */
    bool is_tensor = !PyArray_Check(view->owner);
    PyObject *holder = is_tensor ? NULL : Py_NewRef(view->owner);
    Status status = is_tensor ? hold_memory(view, &holder) : DONE;
    Py_ssize_t slice = is_tensor ? left : SLICE;
    for (; status == DONE && left > 0; left -= slice) {
        Py_ssize_t count = Py_MIN(left, slice);
        bool fits;
        Py_BEGIN_ALLOW_THREADS
        fits = advance(&copy, count);
        Py_END_ALLOW_THREADS
        status = fits ? count_work(out, count) : DECLINED;
    }
    Py_XDECREF(holder);
    return status;
}

/* Fills out->pad with copies of the element at its start. */
void repeat_pad(Output *out)
{
    size_t size = kind_size(out->kind);
    for (size_t i = size; i < sizeof out->pad; i++) out->pad[i] = out->pad[i - size];
}

void write_pad(const Output *out, char *to, Py_ssize_t bytes)
{
    Py_ssize_t done = 0, step = sizeof out->pad;
    if (memcmp(out->pad, out->pad + 1, step - 1) == 0) {
        memset(to, out->pad[0], bytes);
        return;
    }
    char pad[sizeof out->pad]; /* a local copy stays in a register */
    memcpy(pad, out->pad, step);
    for (; done + step <= bytes; done += step) memcpy(to + done, pad, step);
    memcpy(to + done, pad, bytes - done);
}
