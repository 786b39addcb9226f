/* plan(): checks the description of a batch once, and keeps it in the form that take() runs. */
#include "plan.h"

static bool refuse(const char *message)
{
    PyErr_Format(PyExc_ValueError, "plan: %s", message);
    return false;
}

static void *zeroed(Py_ssize_t count, size_t size)
{
    void *memory = PyMem_Calloc(Py_MAX(count, 1), size);
    return memory ? memory : PyErr_NoMemory();
}

static void free_plan(PyObject *capsule)
{
    Plan *plan = PyCapsule_GetPointer(capsule, PLAN_NAME);
    for (Field *field = plan->fields; field < plan->fields + plan->field_count; field++) {
        for (Py_ssize_t i = 0; i < field->source_count; i++) PyMem_Free(field->sources[i].pieces);
        PyMem_Free(field->sources);
    }
    for (Py_ssize_t i = 0; i < plan->cuts_count; i++) PyMem_Free(plan->cuts[i].first_rows);
    PyMem_Free(plan->fields);
    PyMem_Free(plan->cuts);
    Py_XDECREF(plan->description);
    PyMem_Free(plan);
}

/* Sets `data` to the `size` elements of `x`, or to NULL if `x` is None. */
static bool read_vector(PyObject *x, Kind kind, Py_ssize_t size, const void **data)
{
    PyArrayObject *array = (PyArrayObject *)x;
    *data = NULL;
    if (x == Py_None) return true;
    if (!PyArray_Check(x) || kind_of_array(array) != kind || !PyArray_ISCARRAY_RO(array) ||
        PyArray_SIZE(array) != size) {
        return refuse("marks or offsets have the wrong dtype, layout or size");
    }
    *data = PyArray_DATA(array);
    return true;
}

static bool read_value(PyObject *x, Kind kind, bool *is_given, char *value)
{
    *is_given = x != Py_None;
    if (!*is_given) return true;
    if (!PyBytes_Check(x) || PyBytes_GET_SIZE(x) != kind_size(kind)) {
        return refuse("a fill or pad value must be the bytes of one element");
    }
    memcpy(value, PyBytes_AS_STRING(x), kind_size(kind));
    return true;
}

/* The first piece of a field gives the shape of its entries. */
static bool check_entries(Field *field, PyArrayObject *values)
{
    int ndim = PyArray_NDIM(values) - 1;
    if (ndim < 0 || ndim > NPY_MAXDIMS - 2) return refuse("values have no rows, or too many axes");
    const npy_intp *shape = PyArray_DIMS(values) + 1;
    if (field->entry_ndim < 0) {
        field->entry_ndim = ndim;
        memcpy(field->entry_shape, shape, ndim * sizeof *shape);
        field->entry_size = PyArray_MultiplyList(shape, ndim);
    }
    if (ndim != field->entry_ndim || memcmp(field->entry_shape, shape, ndim * sizeof *shape)) {
        return refuse("entries differ in shape");
    }
    Py_ssize_t stride = PyArray_ITEMSIZE(values);
    for (int d = ndim; PyArray_SIZE(values) && d > 0; stride *= shape[--d]) {
        if (shape[d - 1] > 1 && PyArray_STRIDE(values, d) != stride) {
            return refuse("the elements of an entry are not adjacent");
        }
    }
    return true;
}

static bool read_piece(Field *field, PyObject *chunk, Piece *piece, Py_ssize_t *rows)
{
    PyArrayObject *values;
    PyObject *missing, *offsets, *absent;
    if (!PyTuple_Check(chunk)) return refuse("a chunk must be a tuple");
    if (!PyArg_ParseTuple(chunk, "O!OOO", &PyArray_Type, &values, &missing, &offsets, &absent) ||
        !check_entries(field, values)) {
        return false;
    }
    const char *name = PyArray_DESCR(values)->typeobj->tp_name; /* ml_dtypes 0.5.0 has no prefix */
    bool is_bfloat16 = strcmp(name, "ml_dtypes.bfloat16") == 0 || strcmp(name, "bfloat16") == 0;
    piece->kind = is_bfloat16 && PyArray_ITEMSIZE(values) == 2 ? K_BF16 : kind_of_array(values);
    piece->data = PyArray_BYTES(values);
    piece->stride = PyArray_STRIDE(values, 0);
    *rows = piece->entries = PyArray_DIM(values, 0);
    bool is_ragged = field->layout >= PADDED_ROWS;
    if (piece->kind == K_NONE || is_ragged != PyArray_Check(offsets) ||
        (field->layout == TEXT &&
         (piece->kind != K_U8 || field->entry_ndim || !PyArray_IS_C_CONTIGUOUS(values)))) {
        return refuse("a chunk does not suit the layout of its field");
    }
    if (is_ragged) *rows = Py_MAX(PyArray_SIZE((PyArrayObject *)offsets) - 1, 0);
    return read_vector(missing, K_BOOL, PyArray_SIZE(values), (const void **)&piece->missing) &&
           read_vector(offsets, K_I64, *rows + 1, (const void **)&piece->offsets) &&
           read_vector(absent, K_BOOL, *rows, (const void **)&piece->absent);
}

/* Takes `cuts` over, and gives its index among those of the plan, or -1. */
static Py_ssize_t share_cuts(Plan *plan, Cuts cuts)
{
    size_t bytes = (cuts.count + 1) * sizeof(int64_t);
    plan->rows = Py_MIN(plan->rows, cuts.first_rows[cuts.count]);
    for (Py_ssize_t i = 0; i < plan->cuts_count; i++) {
        const Cuts *known = plan->cuts + i;
        if (known->count == cuts.count && !memcmp(known->first_rows, cuts.first_rows, bytes)) {
            PyMem_Free(cuts.first_rows);
            return i;
        }
    }
    Cuts *all = PyMem_Realloc(plan->cuts, (plan->cuts_count + 1) * sizeof cuts);
    if (all == NULL) {
        PyMem_Free(cuts.first_rows);
        PyErr_NoMemory();
        return -1;
    }
    (plan->cuts = all)[plan->cuts_count] = cuts;
    return plan->cuts_count++;
}

static bool read_source(Plan *plan, Field *field, PyObject *given, Source *source)
{
    PyObject *chunks, *fill;
    int nan_is_missing;
    unsigned long long exact_limit;
    if (!PyTuple_Check(given)) return refuse("a source must be a tuple");
    if (!PyArg_ParseTuple(given, "O!OpK", &PyTuple_Type, &chunks, &fill, &nan_is_missing,
                          &exact_limit) ||
        !read_value(fill, field->kind, &source->has_fill, source->fill)) {
        return false;
    }
    source->nan_is_missing = nan_is_missing;
    source->exact_limit = exact_limit;
    Cuts cuts = {PyTuple_GET_SIZE(chunks), NULL};
    if (cuts.count == 0) return refuse("a source has no chunks");
    bool is_read = (source->pieces = zeroed(cuts.count, sizeof(Piece))) &&
                   (cuts.first_rows = zeroed(cuts.count + 1, sizeof(int64_t)));
    for (Py_ssize_t i = 0, rows = 0; is_read && i < cuts.count; i++) {
        Piece *piece = source->pieces + i;
        is_read = read_piece(field, PyTuple_GET_ITEM(chunks, i), piece, &rows) &&
                  (rows <= INT64_MAX - cuts.first_rows[i] || refuse("there are too many rows"));
        cuts.first_rows[i + 1] = is_read ? cuts.first_rows[i] + rows : 0;
        source->kind = i == 0 || source->kind == piece->kind ? piece->kind : K_NONE;
        source->has_marks |= piece->missing != NULL;
    }
    if (!is_read) PyMem_Free(cuts.first_rows);
    return is_read && (source->cuts = share_cuts(plan, cuts)) >= 0;
}

/* The index of `name` among `count` names, or -1 with an exception set. */
static int find_name(PyObject *name, const char *const *names, int count)
{
    for (int i = 0; PyUnicode_Check(name) && i < count; i++) {
        if (PyUnicode_CompareWithASCIIString(name, names[i]) == 0) return i;
    }
    refuse("there is no such layout or sibling");
    return -1;
}

static bool read_siblings(Field *field, PyObject *siblings)
{
    static const char *const names[] = {"mask", "lengths", "offsets", "positions", "owners"};
    if (PyTuple_GET_SIZE(siblings) > SIBLING_COUNT) return refuse("there are too many siblings");
    for (; field->sibling_count < PyTuple_GET_SIZE(siblings); field->sibling_count++) {
        int found =
            find_name(PyTuple_GET_ITEM(siblings, field->sibling_count), names, SIBLING_COUNT);
        if (found < 0) return false;
        bool suits = field->layout == PADDED_ROWS ? found <= LENGTHS
                                                  : field->layout == FLAT_ROWS && found >= LENGTHS;
        if (!suits) return refuse("a sibling does not suit the layout of its field");
        field->siblings[field->sibling_count] = found;
    }
    return true;
}

static bool read_field(Plan *plan, PyObject *given, Field *field)
{
    static const char *const layouts[] = {"dense", "stacked", "padded", "flat", "text"};
    PyObject *name, *dtype, *sources, *siblings, *pad;
    int left, truncates, layout;
    if (!PyTuple_Check(given)) return refuse("a field must be a tuple");
    if (!PyArg_ParseTuple(given, "OOO!O!Oppnn", &name, &dtype, &PyTuple_Type, &sources,
                          &PyTuple_Type, &siblings, &pad, &left, &truncates, &field->multiple_of,
                          &field->length) ||
        (layout = find_name(name, layouts, LAYOUT_COUNT)) < 0) {
        return false;
    }
    field->layout = layout;
    field->kind = kind_of_dtype(dtype);
    field->pads_left = left;
    field->truncates = truncates;
    field->entry_ndim = -1;
    Py_ssize_t count = PyTuple_GET_SIZE(sources);
    if (field->kind == K_NONE || field->multiple_of < 1 || count == 0 ||
        (count > 1 && layout != STACKED)) {
        return refuse("a field has a bad dtype, multiple_of or number of sources");
    }
    bool is_read = read_value(pad, field->kind, &field->has_pad, field->pad) &&
                   read_siblings(field, siblings) &&
                   (field->sources = zeroed(count, sizeof(Source)));
    field->source_count = is_read ? count : 0;
    for (Py_ssize_t i = 0; is_read && i < count; i++) {
        is_read = read_source(plan, field, PyTuple_GET_ITEM(sources, i), field->sources + i);
    }
    return is_read;
}

PyObject *py_plan(PyObject *module, PyObject *fields)
{
    if (!check_call(1, 1)) return NULL;
    if (!PyTuple_Check(fields)) return PyErr_Format(PyExc_TypeError, "plan: expected a tuple");
    Plan *plan = zeroed(1, sizeof(Plan));
    PyObject *capsule = plan ? PyCapsule_New(plan, PLAN_NAME, free_plan) : NULL;
    if (capsule == NULL) {
        PyMem_Free(plan);
        return NULL;
    }
    plan->description = Py_NewRef(fields);
    plan->rows = INT64_MAX;
    bool is_read = (plan->fields = zeroed(PyTuple_GET_SIZE(fields), sizeof(Field))) != NULL;
    plan->field_count = is_read ? PyTuple_GET_SIZE(fields) : 0;
    for (Py_ssize_t i = 0; is_read && i < plan->field_count; i++) {
        is_read = read_field(plan, PyTuple_GET_ITEM(fields, i), plan->fields + i);
    }
    if (!is_read) Py_CLEAR(capsule);
    return capsule;
}
