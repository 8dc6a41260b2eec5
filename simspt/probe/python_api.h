/* The interpreter's functions. They are looked up in the running process, so the probe needs no
 * Python headers and fits every version. */
#pragma once
#include <stdbool.h>
#include <sys/types.h>

struct python_slot { int number; void *value; };
struct python_spec { const char *name; int size, item_size, flags; struct python_slot *slots; };

/* X(result, name, parameters) */
#define EACH_PYTHON_FUNCTION(X)                              \
    X(const char *, Py_GetVersion, (void))                   \
    X(int, Py_IsInitialized, (void))                         \
    X(int, Py_AddPendingCall, (int (*)(void *), void *))     \
    X(void, Py_IncRef, (void *))                             \
    X(void, Py_DecRef, (void *))                             \
    X(int, PyGILState_Ensure, (void))                        \
    X(void, PyGILState_Release, (int))                       \
    X(void *, PyGILState_GetThisThreadState, (void))         \
    X(void *, PyEval_GetFrame, (void))                       \
    X(void *, PyFrame_GetBack, (void *))                     \
    X(void *, PyFrame_GetCode, (void *))                     \
    X(int, PyFrame_GetLineNumber, (void *))                  \
    X(int, PyCode_Addr2Line, (void *, int))                  \
    X(void *, _PyEval_EvalFrameDefault, (void))              \
    X(void *, PyObject_GetAttr, (void *, void *))            \
    X(void *, PyObject_GetAttrString, (void *, const char *)) \
    X(int, PyObject_HasAttrString, (void *, const char *))   \
    X(int, PyObject_SetAttr, (void *, void *, void *))       \
    X(int, PyObject_SetAttrString, (void *, const char *, void *)) \
    X(void *, PyObject_Call, (void *, void *, void *))       \
    X(void *, PyObject_Repr, (void *))                       \
    X(void *, PySequence_Tuple, (void *))                    \
    X(ssize_t, PyObject_Size, (void *))                      \
    X(ssize_t, PyTuple_Size, (void *))                       \
    X(void *, PyTuple_GetItem, (void *, ssize_t))            \
    X(void *, PyDict_GetItem, (void *, void *))              \
    X(void *, PyDict_GetItemString, (void *, const char *))  \
    X(void *, PySys_GetObject, (const char *))               \
    X(double, PyFloat_AsDouble, (void *))                    \
    X(void *, PyObject_CallFunctionObjArgs, (void *, ...))   \
    X(long, PyLong_AsLong, (void *))                         \
    X(const char *, PyUnicode_AsUTF8, (void *))              \
    X(void *, PyUnicode_InternFromString, (const char *))    \
    X(void *, PyMethod_New, (void *, void *))                \
    X(void *, PyType_FromSpec, (struct python_spec *))       \
    X(void *, PyType_GenericAlloc, (void *, ssize_t))        \
    X(void *, PyType_GetSlot, (void *, int))                 \
    X(void, PyErr_Fetch, (void **, void **, void **))        \
    X(void, PyErr_Restore, (void *, void *, void *))         \
    X(void, PyErr_Clear, (void))

#define EACH_PYTHON_OBJECT(X) X(PyCode_Type) X(PyFunction_Type) X(_Py_NoneStruct) X(_Py_FalseStruct)

#define AS_FUNCTION(result, name, parameters) result (*name) parameters;
#define AS_OBJECT(name) void *name;
extern struct python_api {
    EACH_PYTHON_FUNCTION(AS_FUNCTION)
    EACH_PYTHON_OBJECT(AS_OBJECT)
    int minor; /* Of the version. */
} py;

bool simspt_find_python(void);
