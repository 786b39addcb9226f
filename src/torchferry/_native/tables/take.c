/* take(): runs a plan for some rows. It finds and measures them, allocates every output, and then
 * writes them all without the GIL. */
#include "../number.h"
#include "plan.h"

/* Below this many bytes, giving up the GIL and waiting for it again costs more than the work. */
#define UNLOCKED_BYTES (1 << 17)
/* Rows in random order are seldom in the cache, so each is asked for this many rows early. */
#define LOOK_AHEAD 24
/* The columns of a stack are written across so many bytes at a time, which stay in the cache. */
#define STACKED_BYTES (1 << 16)

#ifdef __GNUC__
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define PREFETCH(address) ((void)0)
#endif

/* A row of the batch, in the pieces of a column. */
typedef struct {
    int64_t piece, row;
} Place;

/* The entries of one ragged row. The length of a missing row is -1. */
typedef struct {
    int64_t start, length;
} Run;

/* One field of one batch. */
typedef struct {
    Run *runs;
    Py_ssize_t width, total; /* the entries of one padded row, and of all rows without padding */
    Output out;
    char *data, *siblings[SIBLING_COUNT];
} Work;

typedef struct {
    const Plan *plan;
    Py_ssize_t count;
    Place *places; /* `count` for each of the plan's cuts */
    Work *works;
    bool is_run; /* each row follows the one before it */
    double bytes;
} Batch;

static const Place *places_of(const Batch *batch, const Source *source)
{
    return batch->places + source->cuts * batch->count;
}

/* Rows come in random order, so the search has no branch to mispredict. */
static inline Place place_of(const Cuts *cuts, int64_t row)
{
    Py_ssize_t low = 0;
    for (Py_ssize_t count = cuts->count; count > 1; count -= count / 2) {
        low += count / 2 & -(Py_ssize_t)(cuts->first_rows[low + count / 2] <= row);
    }
    return (Place){low, row - cuts->first_rows[low]};
}

static Status locate(Batch *batch, const int64_t *rows)
{
    const Plan *plan = batch->plan;
    batch->is_run = true;
    for (Py_ssize_t i = 1; batch->is_run && i < batch->count; i++) {
        batch->is_run = (uint64_t)rows[i] == (uint64_t)rows[0] + i;
    }
    for (Py_ssize_t c = 0; c < plan->cuts_count; c++) {
        const Cuts cuts = plan->cuts[c];
        Place *places = batch->places + c * batch->count, last = {0, 0};
        for (Py_ssize_t i = 0, count = batch->count; i < count; i++) {
            int64_t row = rows[i];
            if ((uint64_t)row >= (uint64_t)plan->rows) {
                PyErr_SetString(PyExc_IndexError, "take: a row lies outside the table");
                return FAILED;
            }
            bool follows = batch->is_run && i > 0 && row < cuts.first_rows[last.piece + 1];
            places[i] = last = follows ? (Place){last.piece, last.row + 1} : place_of(&cuts, row);
        }
    }
    return DONE;
}

/* Finds the run of each row of a ragged field, and the size of its output. */
static Status measure_runs(const Batch *batch, const Field *field, Work *work)
{
    const Source *source = field->sources;
    const Place *places = places_of(batch, source);
    if ((work->runs = PyMem_New(Run, batch->count + 1)) == NULL) {
        PyErr_NoMemory();
        return FAILED;
    }
    int64_t longest = 0, shortest = INT64_MAX, total = 0;
    int64_t limit = field->truncates && field->length >= 0 ? field->length : INT64_MAX;
    bool has_absent = false;
    for (Py_ssize_t i = 0; i < batch->count; i++) {
        if (i + LOOK_AHEAD < batch->count) {
            Place soon = places[i + LOOK_AHEAD];
            PREFETCH(source->pieces[soon.piece].offsets + soon.row);
        }
        const Piece *piece = source->pieces + places[i].piece;
        int64_t row = places[i].row, start = piece->offsets[row], stop = piece->offsets[row + 1];
        if (piece->absent && piece->absent[row]) {
            work->runs[i] = (Run){0, -1};
            has_absent = true;
            continue;
        }
        if (start < 0 || stop < start || stop > piece->entries) {
            PyErr_SetString(PyExc_ValueError, "The offsets of a row lie outside its column.");
            return FAILED;
        }
        int64_t length = Py_MIN(stop - start, limit);
        if (length > INT64_MAX / 2 - total) return DECLINED;
        work->runs[i] = (Run){start, length};
        longest = Py_MAX(longest, length);
        shortest = Py_MIN(shortest, length);
        total += length;
    }
    work->total = total;
    if (field->layout == TEXT) return DONE;
    if (has_absent && !source->has_fill) return DECLINED;
    if (field->layout == FLAT_ROWS) return DONE;
    /* A missing row needs an element, or nothing would show it to be missing. */
    if (has_absent && longest == 0 && (!field->has_pad || field->entry_ndim)) return DECLINED;
    longest = Py_MAX(longest, has_absent);
    if (!field->has_pad && shortest < longest) return DECLINED;
    int64_t step = field->multiple_of;
    work->width =
        field->length >= 0 ? field->length : (longest / step + (longest % step > 0)) * step;
    return work->width < longest || (!field->has_pad && work->width > longest) ? DECLINED : DONE;
}

static Status add_output(Batch *batch, PyObject *outputs, PyObject *empty, Kind kind, int ndim,
                         const Py_ssize_t *shape, char **data)
{
    double reach = (double)kind_size(kind), bytes = reach;
    for (int d = 0; d < ndim; d++) {
        reach *= (double)Py_MAX(shape[d], 1);
        bytes *= (double)shape[d];
    }
    if (reach >= 0x1p62 || !can_allocate(bytes)) return DECLINED;
    batch->bytes += bytes;
    PyObject *tensor;
    Status status = new_tensor(empty, kind, ndim, shape, &tensor, data);
    if (status == DONE && PyList_Append(outputs, tensor) < 0) status = FAILED;
    Py_XDECREF(tensor);
    return status;
}

static Status add_numbers(Batch *batch, const Field *field, Work *work, PyObject *outputs,
                          PyObject *empty)
{
    Py_ssize_t shape[NPY_MAXDIMS + 1], count = batch->count;
    int ndim = 0;
    shape[ndim++] = field->layout == FLAT_ROWS ? work->total : count;
    if (field->layout == PADDED_ROWS) shape[ndim++] = work->width;
    for (int d = 0; d < field->entry_ndim; d++) shape[ndim++] = field->entry_shape[d];
    if (field->layout == STACKED) shape[ndim++] = field->source_count;
    double before = batch->bytes;
    Status status = add_output(batch, outputs, empty, field->kind, ndim, shape, &work->data);
    work->out = output_of(field->kind, (Py_ssize_t)(batch->bytes - before));
    for (int i = 0; status == DONE && i < field->sibling_count; i++) {
        Sibling sibling = field->siblings[i];
        shape[0] = sibling >= POSITIONS ? work->total : count + (sibling == OFFSETS);
        status = add_output(batch, outputs, empty, sibling == MASK ? K_BOOL : K_I64,
                            sibling == MASK ? 2 : 1, shape, work->siblings + i);
    }
    return status;
}

static Status add_text(const Batch *batch, const Field *field, const Work *work, PyObject *outputs)
{
    const Place *places = places_of(batch, field->sources);
    PyObject *texts = PyList_New(batch->count);
    Status status = texts ? DONE : FAILED;
    for (Py_ssize_t i = 0; status == DONE && i < batch->count; i++) {
        Run run = work->runs[i];
        const char *start = field->sources->pieces[places[i].piece].data + run.start;
        PyObject *text = run.length < 0 ? Py_NewRef(Py_None)
                                        : PyUnicode_DecodeUTF8(start, run.length, "surrogatepass");
        if (text == NULL) status = FAILED;
        PyList_SET_ITEM(texts, i, text);
    }
    if (status == DONE && PyList_Append(outputs, texts) < 0) status = FAILED;
    Py_XDECREF(texts);
    return status;
}

static bool is_checked(const Source *source)
{
    return source->nan_is_missing || source->exact_limit;
}

/* Writes one element that is not marked as missing. False if the core must decline it. */
static inline Py_ALWAYS_INLINE bool write_element(Kind from_kind, Kind to_kind, bool checks,
                                                  const Source *source, const char *from, char *to)
{
    Number n = load(from_kind, from);
    if (checks && source->nan_is_missing && (isnan(n.re) || isnan(n.im))) {
        memcpy(to, source->fill, kind_size(to_kind));
        return source->has_fill;
    }
    if (checks && source->exact_limit && n.form <= UNSIGNED &&
        !in_range(n, -(int64_t)source->exact_limit, source->exact_limit)) {
        return false;
    }
    if (from_kind != to_kind) return store(to_kind, to, n);
    memcpy(to, from, kind_size(to_kind));
    return true;
}

/* A column of single numbers. Missing ones come at random, so no branch depends on them.
 * With `is_run`, the rows follow each other in one piece. */
static inline Py_ALWAYS_INLINE bool write_numbers(Kind from_kind, Kind to_kind, bool checks,
                                                  bool is_run, const Source *given,
                                                  const Place *places, Py_ssize_t count,
                                                  char *start, Py_ssize_t step)
{
    /* Local copies stay in registers, since no store can change them. */
    const Source source = *given;
    const Piece first = source.pieces[places[0].piece];
    const int64_t first_row = places[0].row;
    for (Py_ssize_t i = 0; i < count; i++) {
        const Piece *piece = is_run ? &first : source.pieces + places[i].piece;
        int64_t row = is_run ? first_row + i : places[i].row;
        Kind kind = from_kind == K_NONE ? piece->kind : from_kind;
        if (!write_element(kind, to_kind, checks, &source, piece->data + row * piece->stride,
                           start + i * step) &&
            !(piece->missing && piece->missing[row])) {
            return false;
        }
    }
    bool any = false;
    char unused[sizeof source.fill], *targets[2] = {unused};
    for (Py_ssize_t i = 0; source.has_marks && i < count; i++) {
        const uint8_t *marks = is_run ? first.missing : source.pieces[places[i].piece].missing;
        bool is_missing = marks && marks[is_run ? first_row + i : places[i].row];
        targets[1] = start + i * step;
        memcpy(targets[is_missing], source.fill, kind_size(to_kind));
        any |= is_missing;
    }
    return source.has_fill || !any;
}

/* Short rows of one length take less time to copy than memcpy takes to call. */
static inline Py_ALWAYS_INLINE void copy_row(char *to, const char *from, Py_ssize_t bytes,
                                             bool streams, bool is_even)
{
    if (!is_even || bytes < 16 || bytes > 128) {
        copy_bytes(to, from, bytes, streams);
        return;
    }
    for (Py_ssize_t at = 0; at < bytes - 16; at += 16) memcpy(to + at, from + at, 16);
    memcpy(to + bytes - 16, from + bytes - 16, 16);
}

/* `count` entries from `start` on, whose elements go `step` bytes apart. */
static inline Py_ALWAYS_INLINE bool write_run(Kind from_kind, Kind to_kind, bool checks,
                                              const Field *field, const Source *source,
                                              const Piece *piece, int64_t start, int64_t count,
                                              char *to, Py_ssize_t step, bool streams)
{
    Py_ssize_t from_size = kind_size(from_kind), size = field->entry_size;
    const char *from = piece->data + start * piece->stride;
    const uint8_t *marks = piece->missing ? piece->missing + start * size : NULL;
    if (piece->stride == size * from_size) { /* the entries are adjacent, and count as one */
        size *= count;
        count = 1;
    }
    for (; count > 0; count--, from += piece->stride, to += size * step) {
        if (marks) {
            for (Py_ssize_t i = 0; i < size; i++) {
                bool is_missing = *marks++;
                if (is_missing) memcpy(to + i * step, source->fill, kind_size(to_kind));
                if (is_missing ? !source->has_fill
                               : !write_element(from_kind, to_kind, checks, source,
                                                from + i * from_size, to + i * step)) {
                    return false;
                }
            }
        } else if (from_kind == to_kind && !checks && step == from_size) {
            copy_row(to, from, size * from_size, streams, piece->offsets == NULL);
        } else {
            for (Py_ssize_t i = 0; i < size; i++) {
                if (!write_element(from_kind, to_kind, checks, source, from + i * from_size,
                                   to + i * step)) {
                    return false;
                }
            }
        }
    }
    return true;
}

static inline void prefetch_run(const Piece *piece, int64_t start, int64_t bytes)
{
    const char *first = piece->data + start * piece->stride;
    /* Lengths come at random, so short rows take no branch. */
    int64_t last = Py_MAX(bytes - 1, 0);
    PREFETCH(first);
    PREFETCH(first + Py_MIN(last, 64));
    PREFETCH(first + Py_MIN(last, 128));
    PREFETCH(first + Py_MIN(last, 192));
    for (int64_t at = 256; at < Py_MIN(bytes, 768); at += 64) PREFETCH(first + at);
}

/* Rows of `bytes` each that need no cast, fill or padding. */
static void copy_rows(const Piece *pieces, const Place *places, Py_ssize_t count, char *to,
                      Py_ssize_t bytes)
{
    for (Py_ssize_t i = -LOOK_AHEAD; i < count; i++) {
        if (i + LOOK_AHEAD < count) {
            Place soon = places[i + LOOK_AHEAD];
            const char *first = pieces[soon.piece].data + soon.row * pieces[soon.piece].stride;
            PREFETCH(first);
            PREFETCH(first + bytes - 1);
        }
        if (i < 0) continue;
        const Piece *piece = pieces + places[i].piece;
        copy_row(to + i * bytes, piece->data + places[i].row * piece->stride, bytes, false, true);
    }
}

static Output repeating(Kind kind, const char *value)
{
    Output out = {.kind = kind};
    memcpy(out.pad, value, kind_size(kind));
    repeat_pad(&out);
    return out;
}

/* The rows `first` to `stop` of a batch, in the source `index` of a field. */
typedef struct {
    Py_ssize_t index, first, stop;
} Part;

/* A `from_kind` of K_NONE stands for that of each piece. */
static inline Py_ALWAYS_INLINE bool write_source_as(Kind from_kind, Kind to_kind, bool checks,
                                                    const Batch *batch, const Field *field,
                                                    const Work *work, Part part)
{
    const Source *source = field->sources + part.index;
    const Place *places = places_of(batch, source) + part.first;
    const Run *runs = work->runs; /* only a stack comes in several parts, and it has none */
    Py_ssize_t count = part.stop - part.first;
    Py_ssize_t step = kind_size(to_kind) * field->source_count, entry = step * field->entry_size;
    char *to = work->data + part.first * entry + part.index * kind_size(to_kind);
    if (runs == NULL && field->entry_size == 1) {
        return batch->is_run && places[0].piece == places[count - 1].piece
                   ? write_numbers(from_kind, to_kind, checks, true, source, places, count, to,
                                   step)
                   : write_numbers(from_kind, to_kind, checks, false, source, places, count, to,
                                   step);
    }
    if (runs == NULL && from_kind == to_kind && !checks && !source->has_marks &&
        field->source_count == 1 && 0 < entry && entry <= 128) {
        copy_rows(source->pieces, places, count, to, entry);
        return true;
    }
    Output pad = repeating(to_kind, field->pad), fill = repeating(to_kind, source->fill);
    for (Py_ssize_t i = -LOOK_AHEAD; i < count; i++) {
        Py_ssize_t soon = i + LOOK_AHEAD;
        if (soon < count) {
            const Piece *piece = source->pieces + places[soon].piece;
            Run run = runs ? runs[soon] : (Run){places[soon].row, 1};
            prefetch_run(piece, run.start, run.length * field->entry_size * kind_size(piece->kind));
        }
        if (i < 0) continue;
        const Piece *piece = source->pieces + places[i].piece;
        Run run = runs ? runs[i] : (Run){places[i].row, 1};
        Py_ssize_t bytes = Py_MAX(run.length, 0) * entry;
        Py_ssize_t spare = field->layout == PADDED_ROWS ? work->width * entry - bytes : 0;
        char *row = field->pads_left ? to + spare : to;
        if (spare)
            write_pad(run.length < 0 ? &fill : &pad, field->pads_left ? to : to + bytes, spare);
        if (bytes &&
            !write_run(from_kind == K_NONE ? piece->kind : from_kind, to_kind, checks, field,
                       source, piece, run.start, run.length, row, step, work->out.streams)) {
            return false;
        }
        to += bytes + spare;
    }
    return true;
}

/* Copies, and the casts that training asks for most, have loops of their own. */
static bool write_source(const Batch *batch, const Field *field, const Work *work, Part part)
{
    const Source *source = field->sources + part.index;
    Kind from = source->kind, to = field->kind;
#define WRITE(from_kind, to_kind, checks)                                                          \
    return write_source_as(from_kind, to_kind, checks, batch, field, work, part)
#define COPY(kind)                                                                                 \
    if (from == to && kind_size(to) == kind_size(kind)) WRITE(kind, kind, false)
#define CAST(from_kind, to_kind, checks)                                                           \
    if (from == from_kind && to == to_kind) WRITE(from_kind, to_kind, checks)
    if (is_checked(source)) {
        CAST(K_F32, K_F32, true);
        CAST(K_F64, K_F32, true);
        CAST(K_F64, K_F64, true);
        CAST(K_I64, K_F64, true);
    } else {
        COPY(K_U8);
        COPY(K_U16);
        COPY(K_U32);
        COPY(K_U64);
        CAST(K_F64, K_F32, false);
        CAST(K_I64, K_F32, false);
        CAST(K_I32, K_F32, false);
        CAST(K_U8, K_F32, false);
        CAST(K_F32, K_F64, false);
        CAST(K_I32, K_I64, false);
        CAST(K_U16, K_I64, false);
        CAST(K_I64, K_I32, false);
    }
    WRITE(K_NONE, to, true);
}

static bool write_field(const Batch *batch, const Field *field, const Work *work)
{
    Py_ssize_t rows = batch->count;
    if (field->layout == STACKED && field->entry_size) {
        rows = STACKED_BYTES / field->entry_size / field->source_count / kind_size(field->kind);
        rows = Py_MAX(rows, 64);
    }
    for (Py_ssize_t first = 0; first < batch->count; first += rows) {
        for (Py_ssize_t index = 0; index < field->source_count; index++) {
            Part part = {index, first, Py_MIN(first + rows, batch->count)};
            if (!write_source(batch, field, work, part)) return false;
        }
    }
    return true;
}

static void write_sibling(const Batch *batch, const Field *field, const Work *work, int index)
{
    Sibling sibling = field->siblings[index];
    char *mask = work->siblings[index];
    int64_t *numbers = (int64_t *)(void *)mask, total = 0;
    if (sibling == OFFSETS) *numbers++ = 0;
    for (Py_ssize_t i = 0; i < batch->count; i++) {
        int64_t length = Py_MAX(work->runs[i].length, 0);
        if (sibling == MASK) {
            memset(mask, 0, work->width);
            memset(mask + (field->pads_left ? work->width - length : 0), 1, length);
            mask += work->width;
        } else if (sibling == LENGTHS || sibling == OFFSETS) {
            *numbers++ = sibling == LENGTHS ? length : (total += length);
        } else {
            for (int64_t k = 0; k < length; k++) *numbers++ = sibling == POSITIONS ? k : i;
        }
    }
}

static bool write_batch(const Batch *batch)
{
    for (Py_ssize_t f = 0; f < batch->plan->field_count; f++) {
        const Field *field = batch->plan->fields + f;
        if (field->layout != TEXT && !write_field(batch, field, batch->works + f)) return false;
        for (int i = 0; i < field->sibling_count; i++) {
            write_sibling(batch, field, batch->works + f, i);
        }
    }
    return true;
}

static Status run_plan(Batch *batch, const int64_t *rows, PyObject *outputs, PyObject *empty)
{
    Status status = locate(batch, rows);
    int is_intercepted = -1; /* not asked yet: text needs no torch op */
    for (Py_ssize_t f = 0; status == DONE && f < batch->plan->field_count; f++) {
        const Field *field = batch->plan->fields + f;
        Work *work = batch->works + f;
        if (field->layout != TEXT && is_intercepted < 0 && (is_intercepted = intercepted())) {
            return is_intercepted < 0 ? FAILED : DECLINED;
        }
        if (field->layout >= PADDED_ROWS) status = measure_runs(batch, field, work);
        if (status != DONE) break;
        status = field->layout == TEXT ? add_text(batch, field, work, outputs)
                                       : add_numbers(batch, field, work, outputs, empty);
    }
    if (status != DONE) return status;
    PyThreadState *thread = batch->bytes >= UNLOCKED_BYTES ? PyEval_SaveThread() : NULL;
    bool is_written = write_batch(batch);
    if (thread) PyEval_RestoreThread(thread);
    return is_written ? DONE : DECLINED;
}

static bool is_row_vector(PyObject *x)
{
    PyArrayObject *array = (PyArrayObject *)x;
    return PyArray_CheckExact(x) && kind_of_array(array) == K_I64 && PyArray_NDIM(array) == 1 &&
           PyArray_ISCARRAY_RO(array);
}

FASTCALL(py_take)
{
    const Plan *plan = check_call(nargs, 3) ? PyCapsule_GetPointer(args[0], PLAN_NAME) : NULL;
    if (plan == NULL) return NULL;
    if (!is_row_vector(args[1])) {
        return PyErr_Format(PyExc_TypeError, "take: rows must be a contiguous vector of int64");
    }
    PyArrayObject *rows = (PyArrayObject *)args[1];
    Batch batch = {plan, PyArray_DIM(rows, 0)};
    batch.places = PyMem_New(Place, plan->cuts_count * batch.count + 1);
    batch.works = PyMem_Calloc(plan->field_count + 1, sizeof(Work));
    PyObject *outputs = batch.places && batch.works ? PyList_New(0) : PyErr_NoMemory();
    Status status = outputs ? run_plan(&batch, PyArray_DATA(rows), outputs, args[2]) : FAILED;
    for (Py_ssize_t f = 0; batch.works && f < plan->field_count; f++)
        PyMem_Free(batch.works[f].runs);
    PyMem_Free(batch.works);
    PyMem_Free(batch.places);
    if (status != DONE) Py_CLEAR(outputs);
    return status == DECLINED ? Py_NewRef(Py_None) : outputs;
}

FASTCALL(py_row_numbers)
{
    if (!check_call(nargs, 2)) return NULL;
    PyObject *given = args[0];
    int64_t length = PyLong_AsLongLong(args[1]);
    if (length == -1 && PyErr_Occurred()) return NULL;
    bool is_list = PyList_CheckExact(given), is_valid = true;
    if (!is_list && !is_row_vector(given)) Py_RETURN_NONE;
    npy_intp count = is_list ? PyList_GET_SIZE(given) : PyArray_DIM((PyArrayObject *)given, 0);
    PyObject *result = PyArray_SimpleNew(1, &count, NPY_INT64);
    if (result == NULL) return NULL;
    int64_t *rows = PyArray_DATA((PyArrayObject *)result);
    if (!is_list) memcpy(rows, PyArray_DATA((PyArrayObject *)given), count * sizeof *rows);
    for (npy_intp i = 0; is_list && is_valid && i < count; i++) {
        PyObject *item = i < PyList_GET_SIZE(given) ? PyList_GET_ITEM(given, i) : Py_None;
        is_valid = PyLong_CheckExact(item) && read_small_int(item, rows + i);
    }
    for (npy_intp i = 0; is_valid && i < count; i++)
        is_valid = (uint64_t)rows[i] < (uint64_t)length;
    if (!is_valid) Py_SETREF(result, Py_NewRef(Py_None));
    return result;
}
