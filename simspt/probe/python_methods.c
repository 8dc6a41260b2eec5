/* Standing in for methods of Python's library. A stand-in adds no frame to a traceback. */
#include "probe.h"

#include <string.h>

#include "python.h"
#include "python_api.h"

/* From the stable ABI. */
enum { TP_CALL = 50, TP_DESCR_GET = 54, TP_GETATTRO = 58, TP_METHODS = 64, TP_REPR = 66,
       TP_SETATTRO = 69, HAS_VERSION_TAG = 1 << 18 };
struct method_definition { const char *name; python_method *method; int flags; const char *doc; };

void *simspt_python_attribute(void *owner, const char *name)
{
    void *value = owner ? py.PyObject_GetAttrString(owner, name) : NULL;
    if (value) py.Py_DecRef(value);
    else py.PyErr_Clear();
    return value;
}

/* A method in C is called through its definition, also where it is already bound. */
python_method *simspt_replace_method(void *type, const char *name, python_method *with)
{
    struct method_definition *each = type ? py.PyType_GetSlot(type, TP_METHODS) : NULL;
    py.PyErr_Clear();
    while (each && each->name && strcmp(each->name, name)) each++;
    if (!each || !each->name) return NULL;
    python_method *replaced = each->method;
    if (with) each->method = with;
    return replaced;
}

/* It has the attributes of its function, even `__class__`, so `inspect` takes it for that. */
struct stand_in {
    void *head[2], *function;
    python_wrapper *wrapper;
    const void *data;
};

static void *call(struct stand_in *self, void *arguments, void *keywords)
{
    return self->wrapper(self->data, self->function, arguments, keywords);
}

static void *bind(struct stand_in *self, void *instance, void *type)
{
    (void)type;
    if (instance && instance != py._Py_NoneStruct) return py.PyMethod_New(self, instance);
    py.Py_IncRef(self);
    return self;
}

static void *get(struct stand_in *self, void *name)
{
    return py.PyObject_GetAttr(self->function, name);
}

static int set(struct stand_in *self, void *name, void *value)
{
    return py.PyObject_SetAttr(self->function, name, value);
}

static void *describe(struct stand_in *self) { return py.PyObject_Repr(self->function); }

bool simspt_wrap_function(void *owner, const char *name, python_wrapper *wrapper, const void *data)
{
    static struct python_slot slots[] = {
        {TP_CALL, call}, {TP_DESCR_GET, bind}, {TP_GETATTRO, get}, {TP_SETATTRO, set},
        {TP_REPR, describe}, {0},
    };
    static struct python_spec spec = {"builtins.function", sizeof(struct stand_in), 0,
                                      HAS_VERSION_TAG, slots};
    static void *type;
    void **function = simspt_python_attribute(owner, name);
    if (!function || function[1] != py.PyFunction_Type) return false;
    if (!type) type = py.PyType_FromSpec(&spec);
    struct stand_in *made = type ? py.PyType_GenericAlloc(type, 0) : NULL;
    if (made) {
        py.Py_IncRef(function);
        made->function = function, made->wrapper = wrapper, made->data = data;
        py.PyObject_SetAttrString(owner, name, made);
        py.Py_DecRef(made);
    }
    py.PyErr_Clear();
    return made;
}
