/* The structure walker. Exact lists, tuples and dicts are opened here, others by Python. */
#include "../native.h"

/* An entry owns its source, so that no later object can take the same address. */
typedef struct {
    PyObject *source, *result; /* no result yet: the source is an ancestor of this place */
} Entry;

#define SMALL_TABLE 32

typedef struct {
    LeafFunction leaf;
    void *context;
    int depth;
    size_t used, capacity;
    Entry *table, small[SMALL_TABLE];
} Walker;

static Entry *find(Entry *table, size_t capacity, PyObject *source)
{
    size_t i = (size_t)(((uint64_t)(uintptr_t)source * 0x9E3779B97F4A7C15u) >> 32);
    for (;; i++) {
        Entry *entry = table + (i & (capacity - 1));
        if (entry->source == NULL || entry->source == source) return entry;
    }
}

static int make_room(Walker *w)
{
    if (2 * (w->used + 1) <= w->capacity) return 0;
    size_t capacity = 4 * w->capacity;
    Entry *table = PyMem_Calloc(capacity, sizeof(Entry));
    if (table == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    for (Entry *old = w->table; old < w->table + w->capacity; old++) {
        if (old->source) *find(table, capacity, old->source) = *old;
    }
    if (w->table != w->small) PyMem_Free(w->table);
    w->table = table;
    w->capacity = capacity;
    return 0;
}

/* Adds a step to the path of the Refusal in flight: `key`, else keys[index], else `index`. */
static void add_step(PyObject *key, PyObject *keys, Py_ssize_t index)
{
    if (!PyErr_ExceptionMatches(rt.refusal_type)) return;
    PyObject *type, *refusal, *traceback;
    PyErr_Fetch(&type, &refusal, &traceback);
    PyErr_NormalizeException(&type, &refusal, &traceback);
    key = key ? Py_NewRef(key) : keys ? PySequence_GetItem(keys, index) : PyLong_FromSsize_t(index);
    if (key) Py_XDECREF(PyObject_CallMethodOneArg(refusal, rt.s_inside, key));
    Py_XDECREF(key);
    PyErr_Restore(type, refusal, traceback);
}

static PyObject *visit(Walker *w, PyObject *x);

/* Maps the items of `children` into a new list. It works on its own copy, so a leaf
 * function that changes the original does no harm. */
static PyObject *map_items(Walker *w, PyObject *children, PyObject *keys)
{
    PyObject *list = PySequence_List(children);
    for (Py_ssize_t i = 0; list && i < PyList_GET_SIZE(list); i++) {
        PyObject *result = visit(w, PyList_GET_ITEM(list, i));
        if (result == NULL) add_step(NULL, keys, i);
        if (result == NULL || PyList_SetItem(list, i, result) < 0) Py_CLEAR(list);
    }
    return list;
}

static PyObject *map_dict(Walker *w, PyObject *x)
{
    PyObject *dict = PyDict_Copy(x), *key, *child; /* both borrowed from our own copy */
    Py_ssize_t position = 0;
    while (dict && PyDict_Next(dict, &position, &key, &child)) {
        PyObject *result = visit(w, child);
        Py_ssize_t size = PyDict_GET_SIZE(dict);
        int failed = result == NULL || (result != child && PyDict_SetItem(dict, key, result) < 0);
        if (result == NULL) add_step(key, NULL, 0);
        if (!failed && PyDict_GET_SIZE(dict) != size) {
            PyErr_Format(PyExc_ValueError, "the hash of the dict key %R has changed", key);
            failed = true;
        }
        if (failed) Py_CLEAR(dict);
        Py_XDECREF(result);
    }
    return dict;
}

/* `node` is None for a built-in container, else the tuple (keys, children, rebuild). */
static PyObject *map_container(Walker *w, PyObject *x, PyObject *node)
{
    if (w->depth >= MAX_DEPTH)
        return PyObject_CallFunctionObjArgs(rt.refuse_nesting, x, Py_False, NULL);
    PyObject *result;
    w->depth++;
    if (node != Py_None) {
        result = map_items(w, PyTuple_GET_ITEM(node, 1), PyTuple_GET_ITEM(node, 0));
        if (result) Py_SETREF(result, PyObject_CallOneArg(PyTuple_GET_ITEM(node, 2), result));
    } else if (PyDict_CheckExact(x)) {
        result = map_dict(w, x);
    } else {
        result = map_items(w, x, NULL);
        if (result && PyTuple_CheckExact(x)) Py_SETREF(result, PyList_AsTuple(result));
    }
    w->depth--;
    return result;
}

static PyObject *map_object(Walker *w, PyObject *x)
{
    if (is_row(x) || PyDict_CheckExact(x)) return map_container(w, x, Py_None);
    if (PyObject_TypeCheck(x, (PyTypeObject *)rt.tensor_type) || PyArray_Check(x) ||
        PyArray_IsScalar(x, Generic)) {
        return w->leaf(x, w->context);
    }
    PyObject *node = PyObject_CallOneArg(rt.open_node, x);
    if (node) Py_SETREF(node, node == Py_None ? w->leaf(x, w->context) : map_container(w, x, node));
    return node;
}

static PyObject *visit(Walker *w, PyObject *x)
{
    if (x == Py_None || PyFloat_CheckExact(x) || PyLong_CheckExact(x) || PyUnicode_CheckExact(x) ||
        PyBool_Check(x) || PyBytes_CheckExact(x) || PyComplex_CheckExact(x)) {
        return Py_NewRef(x);
    }
    if (make_room(w) < 0) return NULL;
    Entry *entry = find(w->table, w->capacity, x);
    if (entry->result) return Py_NewRef(entry->result);
    if (entry->source) return PyObject_CallFunctionObjArgs(rt.refuse_nesting, x, Py_True, NULL);

    entry->source = Py_NewRef(x);
    if (++w->used % 4096 == 0 && PyErr_CheckSignals() < 0) return NULL;
    PyObject *result = map_object(w, x);
    find(w->table, w->capacity, x)->result = Py_XNewRef(result); /* the table may have moved */
    return result;
}

PyObject *walk(PyObject *tree, LeafFunction leaf, void *context)
{
    Walker w = {.leaf = leaf, .context = context, .capacity = SMALL_TABLE};
    w.table = w.small;
    PyObject *result = visit(&w, tree);
    for (Entry *entry = w.table; entry < w.table + w.capacity; entry++) {
        Py_XDECREF(entry->source);
        Py_XDECREF(entry->result);
    }
    if (w.table != w.small) PyMem_Free(w.table);
    return result;
}

int is_container(PyObject *x)
{
    if (is_row(x) || PyDict_CheckExact(x)) return 1;
    PyObject *node = PyObject_CallOneArg(rt.open_node, x);
    int answer = node == NULL ? -1 : node != Py_None;
    Py_XDECREF(node);
    return answer;
}

static PyObject *call_function(PyObject *leaf, void *function)
{
    return PyObject_CallOneArg(function, leaf);
}

FASTCALL(py_map_leaves)
{
    return check_call(nargs, 2) ? walk(args[1], call_function, args[0]) : NULL;
}
