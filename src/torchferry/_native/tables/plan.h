/* A plan says how the fields of a batch are gathered from the chunks of a table's columns. */
#ifndef TORCHFERRY_PLAN_H
#define TORCHFERRY_PLAN_H

#include "../native.h"

/* Consecutive rows of a column. A row is one entry or, with `offsets`, a run of entries. */
typedef struct {
    const char *data;
    Py_ssize_t stride, entries;
    const uint8_t *missing; /* NULL, or a mark for each element */
    const int64_t *offsets; /* NULL, or where each row starts, and where the last one ends */
    const uint8_t *absent;  /* NULL, or a mark for each row */
    Kind kind;
} Piece;

/* Where the pieces of a column start. Most columns of a table share one. */
typedef struct {
    Py_ssize_t count;
    int64_t *first_rows; /* count + 1 */
} Cuts;

typedef struct {
    Piece *pieces;
    Py_ssize_t cuts; /* an index into those of the plan */
    Kind kind;       /* K_NONE if the pieces differ */
    bool has_marks, has_fill, nan_is_missing;
    char fill[16];
    uint64_t exact_limit; /* 0, or the size above which an integer is declined */
} Source;

typedef enum { DENSE, STACKED, PADDED_ROWS, FLAT_ROWS, TEXT, LAYOUT_COUNT } Layout;
typedef enum { MASK, LENGTHS, OFFSETS, POSITIONS, OWNERS, SIBLING_COUNT } Sibling;

typedef struct {
    Layout layout;
    Kind kind;
    Source *sources;
    Py_ssize_t source_count;
    int entry_ndim;
    Py_ssize_t entry_shape[NPY_MAXDIMS], entry_size;
    bool has_pad, pads_left, truncates;
    char pad[16];
    Py_ssize_t multiple_of, length; /* a length of -1 follows the longest row */
    int sibling_count;
    Sibling siblings[SIBLING_COUNT];
} Field;

typedef struct {
    PyObject *description; /* tuples, which keep every array alive */
    Field *fields;
    Cuts *cuts;
    Py_ssize_t field_count, cuts_count;
    int64_t rows;
} Plan;

#define PLAN_NAME "torchferry.plan"

#endif
