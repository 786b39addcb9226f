/* Copies one array, of any strides, into the output, converting its kind on the way. */
#include "number.h"

/* Below this, giving up the GIL and waiting for it again costs more than the copy. */
#define BULK_BYTES (1 << 17)
/* Elements copied between two looks at signals. */
#define SLICE (1 << 24)

typedef struct {
    Py_ssize_t length, from_stride, to_stride, index;
} Axis;

/* A copy in progress. It holds no Python object, so it can advance without the GIL. */
typedef struct {
    Kind from_kind, to_kind;
    const char *from;
    char *to;
    int ndim;
    Axis axes[NPY_MAXDIMS + 1]; /* innermost first */
} Copy;

static inline Py_ALWAYS_INLINE bool convert(Kind from_kind, Kind to_kind, const char *from,
                                            char *to, Axis axis, Py_ssize_t count)
{
    for (; count > 0; count--, from += axis.from_stride, to += axis.to_stride) {
        if (from_kind == to_kind) {
            memcpy(to, from, kind_size(to_kind));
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
        memcpy(copy->to, copy->from, count * size);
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

/* Lists the axes, merging those that run on in both the array and the output. */
static void plan_axes(Copy *copy, PyArrayObject *array, const Py_ssize_t *strides)
{
    Axis *last = copy->axes;
    *last = (Axis){1, 0, 0, 0};
    for (int d = PyArray_NDIM(array) - 1; d >= 0; d--) {
        Axis axis = {PyArray_DIM(array, d), PyArray_STRIDE(array, d), strides[d], 0};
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

Status copy_array(Job *job, PyArrayObject *array, Kind from, const Py_ssize_t *strides, char *out)
{
    Py_ssize_t left = 1;
    for (int d = 0; d < PyArray_NDIM(array); d++) left *= PyArray_DIM(array, d);
    if (left == 0) return DONE;
    if (PyArray_NDIM(array) > NPY_MAXDIMS) return DECLINED;

    Copy copy;
    copy.from_kind = from;
    copy.to_kind = job->kind;
    copy.from = PyArray_BYTES(array);
    copy.to = out;
    plan_axes(&copy, array, strides);
    if (left * kind_size(job->kind) < BULK_BYTES) {
        job->work += left;
        return advance(&copy, left) ? DONE : DECLINED;
    }

    Status status = DONE;
    Py_INCREF(array); /* another thread may drop it from its list */
    for (; status == DONE && left > 0; left -= SLICE) {
        Py_ssize_t count = Py_MIN(left, SLICE);
        bool fits;
        Py_BEGIN_ALLOW_THREADS
        fits = advance(&copy, count);
        Py_END_ALLOW_THREADS
        status = fits ? count_work(job, count) : DECLINED;
    }
    Py_DECREF(array);
    return status;
}
